"""Moves experts between ranks under skewed routing, and shows the busiest rank's load falling.

    python examples/rebalance.py

Each rank is a process. They take a GPU each, share the ones there are, or run on the CPU.
"""

import argparse
import os
import tempfile

import megamoe
import torch
import torch.distributed as dist
from megamoe import testing

RANKS, EXPERTS, REDUNDANT, TOPK, HIDDEN, INTERMEDIATE, TOKENS = 4, 28, 4, 2, 256, 128, 256


def make_layer(buffer: megamoe.SymmBuffer) -> megamoe.MegaMoE:
    placement = [slot % EXPERTS for slot in range(EXPERTS + REDUNDANT)]
    layer = megamoe.MegaMoE(buffer, placement=placement)
    for expert in layer.local_experts():
        generator = torch.Generator().manual_seed(expert)  # A replica has the same weights on any rank.
        layer.replace_expert(expert, "gate_up", torch.randn(2 * INTERMEDIATE, HIDDEN, generator=generator) / 16)
        layer.replace_expert(expert, "down", torch.randn(HIDDEN, INTERMEDIATE, generator=generator) / 16)
    return layer


def make_batch(rank: int, device: torch.device) -> list[torch.Tensor]:
    """An expert's popularity is 1 / its place in a ranking that puts the popular ones last."""
    generator = torch.Generator().manual_seed(1000 + rank)
    x, _, topk_weights = testing.random_inputs(TOKENS, HIDDEN, EXPERTS, TOPK, generator)
    popularity = 1 / torch.arange(EXPERTS, 0, -1)
    topk_idx = torch.multinomial(popularity.expand(TOKENS, -1), TOPK, generator=generator)
    return [part.to(device) for part in (x, topk_idx, topk_weights)]


def run_rank(rank: int, device_type: str, folder: str) -> None:
    def say(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    def serve(when: str) -> torch.Tensor:
        y: torch.Tensor = layer(*batch)
        loads = layer.gather_loads().sum(1)
        say(f"{when}: rows on each rank {loads.tolist()}, busiest {loads.max() / loads.float().mean():.2f}x the mean")
        return y

    if device_type == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    sizes = EXPERTS + REDUNDANT, TOKENS, TOPK, HIDDEN, INTERMEDIATE
    with megamoe.get_symm_buffer_for_mega_moe(dist.group.WORLD, *sizes, device_type, timeout_s=120) as buffer:
        layer, batch = make_layer(buffer), make_batch(rank, buffer.device)
        before = serve("before")
        say(f"{layer.rebalance()} of {EXPERTS + REDUNDANT} slots changed")
        after = serve("after")
        buffer.check()
        if mismatch := testing.describe_mismatch(after, before):
            raise SystemExit(f"the output of rank {rank} changed: {mismatch}")
    dist.barrier()
    say("every rank's output has the same bits as before")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    device_type = parser.parse_args().device
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (device_type, folder), RANKS)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
