#!/usr/bin/env bash
# Runs the kernels under compute-sanitizer: the tools that are named, or memcheck, synccheck and racecheck.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
(($#)) || set -- memcheck synccheck racecheck
python -c 'import megamoe; megamoe.get_symm_buffer_for_mega_moe(None, 1, 1, 1, 128, 128, "cuda")'

# Each tensor gets an allocation of its own, so that memcheck knows where it ends.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 MEGAMOE_TEST_TIMEOUT_S=120
sanitize() {
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --kernel-name kns=megamoe python -m "$@"
}

# The sanitizer runs one kernel of a process at a time, so ranks that meet must be processes.
for tool in "$@"; do
  echo "== $tool"
  if [[ $tool == memcheck ]]; then
    sanitize pytest -q -m gpu -k 'test_garbage or test_gradient_gemms or every_tile_width or leaves_garbage or minus_one or test_messages'
    sanitize megamoe soak --num-processes 2 --num-calls 30 --hidden 256 --num-max-tokens-per-rank 300
  else
    sanitize pytest -q -m gpu -k 'noise_in_every_input and ue8m0 or noise_in_each_encoding or test_gradient_gemms or every_tile_width and paired or any_num_sms and 6-7 or test_messages and threads'
  fi
done
