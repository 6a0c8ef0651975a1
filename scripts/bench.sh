#!/usr/bin/env bash
# Sets everything up and runs `megamoe bench` with the given flags.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
exec megamoe bench "$@"
