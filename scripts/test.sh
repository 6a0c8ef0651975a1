#!/usr/bin/env bash
# Sets everything up and runs the tests, passing any arguments on to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
exec python -m pytest "$@"
