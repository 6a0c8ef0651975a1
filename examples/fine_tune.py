"""Fine-tunes a small mixture of experts on two ranks, beside the same model in plain PyTorch.

    python examples/fine_tune.py

Then it runs the trained layer one token at a time, as an engine would, and compares the bits with the training batch's.
Each rank is a process. They take a GPU each, share the ones there are, or run on the CPU.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable

import megamoe
import torch
import torch.distributed as dist
import torch.distributed.nn  # PyTorch would import it later, and then keep the process group alive until exit.
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANKS, EXPERTS, TOPK, HIDDEN, INTERMEDIATE, TOKENS, WORDS = 2, 8, 2, 128, 64, 64, 97
BALANCING = 0.01
MOST_DIFFERENCE = 0.02  # The two round differently, so now and then a word takes another expert in one of them.


class PlainExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.l1 = nn.Parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5)
        self.l2 = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        gate, up = (self.l1[ids] @ x.float()[:, None, :, None]).chunk(2, 2)
        return ((self.l2[ids] @ (nn.functional.silu(gate) * up))[..., 0] * weights[..., None]).sum(1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, HIDDEN), nn.Linear(HIDDEN, WORDS)
        self.embedding.requires_grad_(False)
        self.gate = nn.Parameter(torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5)
        self.experts: nn.Module = PlainExperts()

    def mix(self, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's output, and a loss that evens out the experts' loads."""
        x = self.embedding(words).bfloat16()
        ids, weights, scores = megamoe.route(x, self.gate, TOPK, return_scores=True)
        loads = nn.functional.one_hot(ids, EXPERTS).float().mean((0, 1))
        return self.experts(x, ids, weights), EXPERTS * loads @ scores.mean(0)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        """It learns a fixed successor for each word."""
        y, imbalance = self.mix(words)
        return nn.functional.cross_entropy(self.head(y.float()), (7 * words + 3) % WORDS) + BALANCING * imbalance


def with_megamoe(model: Model, buffer: megamoe.SymmBuffer) -> Model:
    """The rank keeps its share of the experts, in FP32. They are multiplied in BF16."""
    l1, l2 = (each.detach().chunk(RANKS)[buffer.rank].clone() for each in model.experts.parameters())
    model.experts = megamoe.MegaMoE(buffer, l1, l2, trainable=True)
    return model


def trainer(model: Model) -> Callable[[torch.Tensor], float]:
    replicated, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.3)

    def step(words: torch.Tensor) -> float:
        optimizer.zero_grad()
        (loss := replicated(words)).backward()
        megamoe.training.clip_grad_norm_(model, 1.0)
        optimizer.step()
        dist.all_reduce(total := loss.detach().cpu())
        return float(total) / RANKS

    return step


def fine_tune(buffer: megamoe.SymmBuffer, steps: int) -> None:
    def say(line: str) -> None:
        if buffer.rank == 0:
            print(line, flush=True)

    model = with_megamoe(Model().to(buffer.device), buffer)
    ours, plain = trainer(model), trainer(Model().to(buffer.device))
    batches = torch.randint(WORDS, (steps, TOKENS), generator=torch.Generator().manual_seed(buffer.rank))
    for step, words in enumerate(batches.to(buffer.device)):
        loss, plain_loss = ours(words), plain(words)
        say(f"step {step:3}: loss {loss:.4f}, in plain PyTorch {plain_loss:.4f}")
        if not abs(loss - plain_loss) <= MOST_DIFFERENCE * max(plain_loss, 1):
            raise SystemExit("the losses have parted")

    in_training, _ = model.mix(words)
    with torch.inference_mode():
        one_by_one = torch.cat([model.mix(word)[0] for word in words.split(1)])
    buffer.check()
    if not torch.equal(in_training, one_by_one):
        raise SystemExit(f"rank {buffer.rank} has other bits token by token")
    dist.barrier()
    say("token by token, the trained layer gives the same bits as in the training batch")


def run_rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    sizes = EXPERTS, TOKENS, TOPK, HIDDEN, INTERMEDIATE
    with megamoe.get_symm_buffer_for_mega_moe(
        dist.group.WORLD, *sizes, options.device, timeout_s=120, token_dtype=torch.bfloat16
    ) as buffer:
        fine_tune(buffer, options.steps)
    dist.destroy_process_group()
    gc.collect()  # DDP may still hold the group, whose threads must end before Python does.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; use a positive integer")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder), RANKS)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
