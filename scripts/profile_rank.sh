#!/usr/bin/env bash
# Writes an Nsight Compute report of one rank's fused kernel. docs/profiling.md explains the modes.
#
#   scripts/profile_rank.sh [--num-processes N] [--rank I] [--output NAME] [flags of megamoe bench]
set -euo pipefail

fail() {
  echo "profile_rank.sh: $1" >&2
  exit 2
}

ranks=1 rank=0 output=mega_moe bench_flags=()
while (($#)); do
  case $1 in
    --num-processes=* | --rank=* | --output=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --num-processes) ranks=${2-} ;;
    --rank) rank=${2-} ;;
    --output) output=${2-} ;;
    -h | --help) sed -n '2,4s/^# \?//p' "$0"; exit ;;
    *) bench_flags+=("$1"); shift; continue ;;
  esac
  (($# >= 2)) || fail "$1 needs a value"
  shift 2
done
output=${output%.ncu-rep}

[[ $ranks =~ ^[1-9][0-9]*$ ]] || fail "--num-processes is '$ranks'; use a positive integer"
[[ $rank =~ ^(0|[1-9][0-9]*)$ ]] && ((rank < ranks)) || fail "--rank is '$rank'; use an integer from 0 to $((ranks - 1))"
[[ ! -e $output.ncu-rep ]] || fail "$output.ncu-rep exists; remove it, or name another with --output"
command -v ncu >/dev/null || fail "ncu was not found; install Nsight Compute and put it on PATH"

venv_python=$(dirname "$0")/../.venv/bin/python
python=${PYTHON:-$([[ -x $venv_python ]] && echo "$venv_python" || echo python3)}
profile=(ncu --kernel-name regex:mega_moe --launch-count 1 --set "${NCU_SET:-full}" --import-source yes --clock-control none)
bench=("$python" -m megamoe bench --device cuda --ncu-profile-only --num-processes "$ranks" "${bench_flags[@]}")

if ((ranks == 1)); then
  "${profile[@]}" --export "$output" "${bench[@]}"
else
  # Replaying one kernel would leave it waiting for peers that have moved on. So every rank runs
  # under ncu, which restarts them all for each pass and launches their kernels together.
  lock_step=(--replay-mode application --lockstep-kernel-launch --communicator tcp --communicator-tcp-num-peers "$ranks")
  ncu "${lock_step[@]}" --version >/dev/null 2>&1 ||
    fail "this ncu does not accept ${lock_step[*]}; upgrade Nsight Compute, or use --num-processes 1"
  reports=$(mktemp -d)
  trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$reports"' EXIT
  for ((i = 0; i < ranks; i++)); do
    mkdir "$reports/$i"
    "${profile[@]}" "${lock_step[@]}" --export "$reports/$i/rank" "${bench[@]}" --local-rank-idx "$i" &
  done
  for ((i = 0; i < ranks; i++)); do wait -n; done
  mv "$reports/$rank"/*.ncu-rep "$output.ncu-rep"
fi
[[ -e $output.ncu-rep ]] || fail "ncu wrote no report; see its messages above"
echo "Wrote $output.ncu-rep"
