"""transformers' Trainer for a model from `convert(..., trainable=True)`. See docs/transformers.md."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megamoe import training
from megamoe._layer.sharding import layers_of
from megamoe._runtime import groups
from megamoe._runtime.extras import needing_extra

with needing_extra("transformers"):
    from transformers import trainer as stock

    from megamoe.integrations._trained import first_buffer, load_pretrained, trained_layers

__all__ = ["Trainer"]

T = TypeVar("T")

_REFUSED_ARGUMENTS = {
    "fsdp": "it would mix the ranks' experts",
    "deepspeed": "it would mix the ranks' experts",
    "fp16": "the experts are multiplied in BF16, and ranks would disagree on which steps to skip",
    "save_on_each_node": "only the first rank has the whole model to write",
}


class _Refusal(stock.TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, *arguments: Any, model: torch.nn.Module, **others: Any) -> None:
        """It lets a wrapper with frozen experts pass, since that saves and clips none of them."""
        is_learning = any(each.requires_grad for _, layer in layers_of(model) for each in layer.parameters())
        if is_learning or trained_layers(model):
            raise TypeError(
                "model has megamoe's trainable experts, which transformers' own Trainer would clip, save and resume "
                "wrongly; use megamoe.integrations.trainer.Trainer"
            )


def refuse_other_trainers() -> None:
    """A default callback is the one place where a Trainer that we did not make shows us its model."""
    if _Refusal not in stock.DEFAULT_CALLBACKS:
        stock.DEFAULT_CALLBACKS.append(_Refusal)


class Trainer(stock.Trainer):  # type: ignore[misc]
    """Clips by the whole model's norm, and saves and resumes every rank's experts."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        for name, member in vars(Trainer).items():
            if callable(member) and not hasattr(stock.Trainer, name):
                raise RuntimeError(f"this transformers' Trainer has no {name}; install transformers 5.17 to 5.27")
        super().__init__(*arguments, **options)
        self.remove_callback(_Refusal)
        _check(self.model, self.args)

    def _clip_grad_norm(self, model: torch.nn.Module) -> torch.Tensor:
        return training.clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        return training.clip_grad_norm_(model, math.inf) if grad_norm is None else grad_norm

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call."""
        if not self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)
        super().save_model(output_dir, _internal_call)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        _on_every_rank(self.model, "loading", lambda: load_pretrained(self.model, resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        rank = self.args.process_index
        _on_every_rank(self.model, "saving", lambda: _save_own_moments(self.model, self.optimizer, output_dir, rank))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, stock.OPTIMIZER_NAME).exists():
            own = _on_every_rank(self.model, "loading", lambda: _read_own_moments(self.model, checkpoint))
            super()._load_optimizer_and_scheduler(checkpoint)
            state = self.optimizer.state_dict()
            self.optimizer.load_state_dict(state | {"state": state["state"] | own})
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


def _check(model: torch.nn.Module, arguments: Any) -> None:
    if not trained_layers(model):
        raise TypeError(
            f"model is a {type(model).__name__} that convert(model, trainable=True) has not converted; pass the "
            "converted model itself, with no wrapper, or use transformers' own Trainer"
        )
    for name, reason in _REFUSED_ARGUMENTS.items():
        if value := getattr(arguments, name):
            raise ValueError(f"args.{name} is {value!r}, but {reason}; leave it out")
    if arguments.n_gpu > 1:
        raise ValueError(f"args.n_gpu is {arguments.n_gpu}; start a process for each GPU, with torchrun")


def _on_every_rank(model: torch.nn.Module, name: str, step: Callable[[], T]) -> T:
    world = dist.group.WORLD if dist.is_initialized() else None
    return groups.on_every_rank(world, step, first_buffer(model).device, step_name=name)


def _own_moments_file(model: torch.nn.Module, folder: str) -> Path:
    """What this rank puts over the first rank's optimizer state. The first's own is empty, and marks the split."""
    buffer = first_buffer(model)
    return Path(folder, f"optimizer_experts_{buffer.rank}_of_{buffer.num_ranks}.pt")


def _save_own_moments(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: str, process_index: int
) -> None:
    buffer = first_buffer(model)
    ranks = dist.get_process_group_ranks(buffer.group) if buffer.group else [process_index]
    if 0 not in ranks:  # They are replicas of those that write.
        return
    own = {each for _, layer in layers_of(model) for each in layer.own_parameters() if buffer.rank > 0}
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    state = {index: each for index, each in optimizer.state_dict()["state"].items() if parameters[index] in own}
    torch.save(state, _own_moments_file(model, folder))


def _read_own_moments(model: torch.nn.Module, folder: str) -> dict[int, Any]:
    if not (file := _own_moments_file(model, folder)).exists():
        raise FileNotFoundError(
            f"resume_from_checkpoint is {folder!r}, which has no {file.name}: its run had the experts on another "
            "number of ranks, or not on megamoe. Resume as it ran, or start a new run from its weights"
        )
    state: dict[int, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return state
