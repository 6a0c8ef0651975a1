#!/usr/bin/env bash
# Sets everything up and runs the vLLM plug-in's tests, passing any arguments on to pytest.
# It uses the vLLM that is installed beside PyTorch. With none, it installs enough of one for the CPU, and hides any GPU.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
if ! python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("vllm"))'; then
  site=$venv/vllm requirements=scripts/vllm-requirements.txt
  if ! cmp --silent $requirements "$site/requirements.txt"; then
    rm -rf "$site"
    python -m pip install --quiet --no-deps --no-compile --target "$site" --requirement $requirements
    cp $requirements "$site/requirements.txt"
  fi
  echo "vLLM is not installed, so only the tests that need no GPU will run." >&2
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} CUDA_VISIBLE_DEVICES=
fi
exec python -m pytest tests/engines/vllm_plugin "$@"
