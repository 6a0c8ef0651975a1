"""Finds a transformers block's shared expert, if `moe` can compute it with the routed ones, which running it shows."""

import copy
import inspect
from itertools import chain
from typing import Any, NamedTuple

import torch

from megamoe import reference
from megamoe._runtime.checks import FLOATS, check_features
from megamoe.integrations._experts_module import ExpertsModule, activation_inputs
from megamoe.integrations._llama4 import ExpertsView

# The weights that are joined into each of MegaMoE's two matrices, as a gated and as an ungated MLP name them.
_GATED = ("gate_proj.weight", "up_proj.weight"), ("down_proj.weight",)
_UNGATED = ("up_proj.weight",), ("down_proj.weight",)
_PROBE_TOKENS = 16


class NotFusableError(Exception):
    """Its text is the reason."""


class FusedAway(torch.nn.Module):
    """Stands where the shared expert was. Adding its output changes no bit, not even a zero's sign."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return torch.full_like(hidden_states, -0.0)


class SharedExpert(NamedTuple):
    name: str  # in the model
    module: torch.nn.Module
    parts: tuple[tuple[str, ...], ...]

    def keywords(self, device: torch.device, trainable: bool) -> dict[str, torch.Tensor]:
        """Copies, for MegaMoE."""
        joined = (torch.cat([self.module.get_parameter(name).detach() for name in names]) for names in self.parts)
        matrices = (each.to(device, None if trainable else torch.bfloat16) for each in joined)
        return dict(zip(("shared_l1_weights", "shared_l2_weights"), matrices, strict=True))

    def stored_names(self) -> dict[str, list[str]]:
        """The model's tensors, by the name of MegaMoE's that joins them."""
        theirs = ([f"{self.name}.{name}" for name in names] for names in self.parts)
        return dict(zip(("shared_l1_blocks", "shared_l2_blocks"), theirs, strict=True))


def find_shared_expert(experts: ExpertsModule) -> SharedExpert:
    """Raises NotFusableError if there is none that megamoe would reproduce."""
    block = experts.parent
    found = [(name, child) for name, child in block.named_children() if name.startswith("shared")]
    if not found:
        raise NotFusableError("its block has no shared expert")
    if isinstance(experts.module, ExpertsView):
        raise NotFusableError("Llama 4 passes a token once for each expert, which would count the shared one as often")
    if any("forward" in vars(each) for each in block.modules()):  # A copy would still call the original.
        raise NotFusableError("another tool has replaced a forward method in its block")
    if experts.is_sharded:
        raise NotFusableError("transformers has split the experts, and its sum would count the shared one many times")
    (name, mlp), parts = found[0], _GATED if experts.activation.is_gated else _UNGATED
    _check_weights(mlp, parts, experts.hidden)
    if not _has_the_routed_activation(mlp, parts, experts):
        raise NotFusableError("its shared expert has another activation than the routed ones, or a further step")
    if not _is_only_added(mlp, experts):
        raise NotFusableError("its block does more than add the shared expert's output")
    return SharedExpert(f"{experts.name.rpartition('.')[0]}.{name}", mlp, parts)


def _check_weights(mlp: torch.nn.Module, parts: tuple[tuple[str, ...], ...], hidden: int) -> None:
    tensors = dict(chain(mlp.named_parameters(), mlp.named_buffers()))
    is_plain = all(type(each) is torch.nn.Parameter and each.dtype in FLOATS for each in tensors.values())
    if tensors.keys() != set(chain(*parts)) or not is_plain:
        raise NotFusableError(f"its shared expert is more or other than a plain floating {', '.join(chain(*parts))}")
    if any(each.is_meta for each in tensors.values()):
        raise NotFusableError("its shared expert is on the meta device")
    if len({tensors[name].requires_grad for name in parts[0]}) > 1:
        raise NotFusableError("only one of its shared expert's gate_proj and up_proj is frozen")
    rows, width = tensors[parts[1][0]].shape
    if rows != hidden or any(tensors[name].shape != (width, hidden) for name in parts[0]):
        raise NotFusableError("its shared expert has another input or output than the routed ones")
    try:
        check_features("I of its shared expert", width)
    except ValueError as error:
        raise NotFusableError(str(error)) from error


@torch.no_grad()
def _has_the_routed_activation(mlp: Any, parts: tuple[tuple[str, ...], ...], experts: ExpertsModule) -> bool:
    """On a copy of width 1, whose matrices pass their inputs on. In training mode, so that any dropout shows."""
    selectors = (torch.eye(len(names), dtype=torch.float64, device="cpu").split(1) for names in parts)
    narrow = {
        id(mlp.get_parameter(name)): torch.nn.Parameter(selector)
        for name, selector in zip(chain(*parts), chain(*selectors), strict=True)
    }
    x = torch.stack(activation_inputs()[-len(parts[0]) :], 1)
    with torch.random.fork_rng(devices=[]):
        got = copy.deepcopy(mlp, narrow).train()(x)
    return torch.allclose(got, reference.activate(x, **experts.activation.keywords()), rtol=1e-5, atol=1e-9)


class _Probe(torch.nn.Module):
    """Keeps its input, and returns a given output."""

    def __init__(self, output: torch.Tensor) -> None:
        super().__init__()
        self.output, self.input = output, torch.empty(0, device="cpu")

    def forward(self, hidden_states: torch.Tensor, *routing: object, **named_routing: object) -> torch.Tensor:
        self.input = hidden_states.flatten().clone()
        return self.output.view_as(hidden_states).clone()


@torch.no_grad()
def _is_only_added(mlp: Any, experts: ExpertsModule) -> bool:
    """On a copy of the block, with probes in place of both kinds of expert."""
    generator = torch.Generator().manual_seed(0)
    x, *outputs = torch.randn(3, 1, _PROBE_TOKENS, experts.hidden, generator=generator, device="cpu").float()
    routed, shared = map(_Probe, outputs)
    takes_ids = "input_ids" in inspect.signature(experts.parent.forward).parameters  # for hash routing
    options = {"input_ids": torch.zeros(x.shape[:2], dtype=torch.int64, device="cpu")} if takes_ids else {}
    try:
        block = copy.deepcopy(experts.parent, {id(experts.module): routed, id(mlp): shared})
        with torch.random.fork_rng(devices=[]):
            y = block.to("cpu", torch.float32).train()(x, **options)
    except (TypeError, RuntimeError):  # It takes more than tokens, or works on them at another width.
        return False
    y = y[0] if isinstance(y, tuple) else y
    return torch.equal(routed.input, shared.input) and torch.equal(y.flatten(), (outputs[0] + outputs[1]).flatten())
