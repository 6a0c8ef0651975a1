#!/usr/bin/env bash
# Runs ruff, mypy and clang-format. With --fix, it first reformats the sources.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
python -m pip install --quiet --requirement scripts/lint-requirements.txt
mapfile -t cpp_files < <(find csrc tests/protocol tests/simulated_gpu tests/stand_ins -type f)
if [[ ${1-} == --fix ]]; then
  ruff format
  ruff check --fix
  clang-format -i "${cpp_files[@]}"
fi
ruff check
ruff format --check
mypy
clang-format --dry-run --Werror "${cpp_files[@]}"
