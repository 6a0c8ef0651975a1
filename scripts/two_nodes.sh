#!/usr/bin/env bash
# Runs two torchrun nodes of two CPU ranks each, in network namespaces of their own, and ends one in the middle of a
# call. It needs root and iproute2, and removes the namespaces that it makes.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$root"
name=megamoe-$$ scratch=$(mktemp -d)

end_node() { ip netns pids "$name-$1" | xargs --no-run-if-empty kill -KILL; }
trap 'for node in 0 1; do end_node $node || true; ip netns delete "$name-$node" || true; done; rm -rf "$scratch"' EXIT

for node in 0 1; do ip netns add "$name-$node"; done
ip -n "$name-0" link add wire type veth peer name wire netns "$name-1"
for node in 0 1; do
  ip -n "$name-$node" address add "192.0.2.$((node + 1))/24" dev wire
  for link in lo wire; do ip -n "$name-$node" link set $link up; done
done

# Each node has its own host name too, so that transport="auto" sees two machines.
on_node() {
  local node=$1
  shift
  GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR timeout 300 ip netns exec "$name-$node" \
    unshare --uts sh -c 'hostname "node$0" && exec "$@"' "$node" python -m torch.distributed.run \
    --nnodes 2 --nproc-per-node 2 --node-rank "$node" --master-addr 192.0.2.1 --master-port 29500 "$@"
}

for command in doctor bench; do
  echo "== $command"
  on_node 1 -m megamoe $command --device cpu &
  on_node 0 -m megamoe $command --device cpu
  wait $!
done

echo "== the second node goes silent in the middle of a call"
within_a_minute() {
  for _ in {1..600}; do
    "$@" && return
    sleep 0.1
  done
  echo "FAILED: $*" >&2
  return 1
}
has_given_up_and_ended() { [[ -s $scratch/gave-up-$1 && ! -e /proc/$(<"$scratch/gave-up-$1") ]]; }

for node in 0 1; do on_node $node tests/two_nodes.py "$scratch" & done
within_a_minute test -e "$scratch/stalled"
ip -n "$name-1" link set wire down
end_node 1
# torchrun itself would wait for the other node, so it is the ranks that are watched.
for rank in 0 1; do within_a_minute has_given_up_and_ended $rank; done
echo "Both ranks of the first node raised in time, and ended."
