#!/usr/bin/env bash
# Sets everything up and runs the SGLang plug-in's tests on the CPU, passing any arguments on to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
use_engine_on_the_cpu sglang
exec python -m pytest tests/engines/sglang_plugin "$@"
