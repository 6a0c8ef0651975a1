#!/usr/bin/env bash
# Sets everything up and runs the vLLM plug-in's tests, passing any arguments on to pytest.
# It uses the vLLM that is installed beside PyTorch. With none, it installs enough of one for the CPU, and hides any GPU.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
if ! python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("vllm"))'; then
  use_engine_on_the_cpu vllm
  echo "vLLM is not installed, so only the tests that need no GPU will run." >&2
fi
exec python -m pytest tests/engines/vllm_plugin "$@"
