#!/usr/bin/env bash
# Builds the relay between nodes against NVSHMEM's wheel, and loads it. It needs nvcc, and no GPU.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
home=$venv/nvshmem/nvidia/nvshmem
cuda=$(nvcc --version | sed -nE 's/.*release ([0-9]+)\..*/\1/p')
[[ -d $home ]] || python -m pip install --quiet --no-deps --target "$venv/nvshmem" "nvidia-nvshmem-cu$cuda==3.9.1"
cmake -G Ninja -S . -B build/relay -DPython_EXECUTABLE="$venv/bin/python" -DMEGAMOE_ARCHITECTURES=90 \
  -DMEGAMOE_NVSHMEM_HOME="$home" >/dev/null
cmake --build build/relay --target _relay
MEGAMOE_NVSHMEM_LIBRARY=$home/lib/libnvshmem_host.so.3 python - <<'PYTHON'
from megamoe.transports import nvshmem

nvshmem._RELAY = nvshmem._RELAY.parents[2] / "build/relay/_relay.so"
assert nvshmem.relay_library().megamoe_relay_launch(b"", 0, None) == b"it is from another build of megamoe"
PYTHON
