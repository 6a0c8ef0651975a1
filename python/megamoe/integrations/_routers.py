"""Puts `megamoe.route` in the place of a transformers router that computes the same, which running it shows."""

import copy
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import torch

from megamoe import reference
from megamoe._router.rule import SCORINGS, Rule
from megamoe.integrations._experts_module import ExpertsModule
from megamoe.router import route

_SELECTION_BIAS = "e_score_correction_bias"
_TENSORS = {"weight", "bias", _SELECTION_BIAS}
_SCALES = ("routed_scaling_factor", "router_scaling_factor")
_PROBE_TOKENS = 64


class _Form(NamedTuple):
    rule: Rule
    gives_ids_first: bool  # as Granite's does in transformers 5.17


def replace_router(experts: ExpertsModule, dtype: torch.dtype | None) -> bool:
    """Returns whether it did. One whose forward is wrapped stays, such as to renumber a split model's experts."""
    for router in experts.parent.children():
        if _has_only_known_tensors(router, experts) and (form := _find_form(router, experts.topk)):
            forward = partial(_forward, router)
            vars(forward)["__func__"] = _forward  # compressed-tensors takes every module's forward for a method.
            vars(router).update(forward=forward, megamoe_form=form, megamoe_dtype=dtype)
            return True
    return False


def _forward(router: Any, hidden_states: torch.Tensor, e_score_correction_bias: Any = None) -> Any:
    form, dtype = router.megamoe_form, router.megamoe_dtype
    x = hidden_states.reshape(-1, hidden_states.shape[-1]).to(torch.bfloat16)
    operands = _operands(router, form.rule, e_score_correction_bias)
    rounded = {name: operands[name].to(dtype) for name in ("gate", "gate_bias") if operands[name] is not None}
    ids, weights, logits = route(x, **operands | rounded, return_logits=True)
    return (ids, weights, logits) if form.gives_ids_first else (logits, weights, ids)


def _operands(router: Any, rule: Rule, given_bias: torch.Tensor | None) -> dict[str, Any]:
    """Some blocks hold the selection bias, and pass it."""
    biases = {
        "gate_bias": getattr(router, "bias", None),
        "selection_bias": getattr(router, _SELECTION_BIAS, given_bias),
    }
    return {"gate": router.weight, **biases, **rule._asdict()}


def _has_only_known_tensors(router: Any, experts: ExpertsModule) -> bool:
    tensors = dict(chain(router.named_parameters(), router.named_buffers()))
    if "forward" in vars(router) or "weight" not in tensors or not tensors.keys() <= _TENSORS:
        return False
    is_gate = tensors["weight"].shape == (experts.num_in_model, experts.hidden)
    is_plain = all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta for tensor in tensors.values()
    )
    return is_gate and is_plain and _arguments_of(router)[1:] in ([], [_SELECTION_BIAS])


def _arguments_of(router: Any) -> list[str]:
    return list(inspect.signature(router.forward).parameters)


def _candidates(router: Any, topk: int) -> Iterator[Rule]:
    scale = next((getattr(router, name) for name in _SCALES if hasattr(router, name)), 1.0)
    groups = getattr(router, "num_group", 1), getattr(router, "topk_group", 1)
    for (num_groups, topk_groups), scoring, renormalize in product((groups, (1, 1)), SCORINGS, (True, False)):
        try:
            yield Rule(topk, scoring, num_groups, topk_groups, renormalize, scale).checked(len(router.weight))
        except ValueError:
            continue


@torch.no_grad()
def _find_form(original: Any, topk: int) -> _Form | None:
    """On a copy with random weights, since a bias of zeros would hide how it is used."""
    router, generator = copy.deepcopy(original).to("cpu", torch.float32).eval(), torch.Generator().manual_seed(0)
    num_experts, hidden = router.weight.shape
    for tensor in chain(router.parameters(), router.buffers()):
        tensor.normal_(std=hidden**-0.5 if tensor.dim() == 2 else 0.1, generator=generator)
    x = torch.empty(_PROBE_TOKENS, hidden, device="cpu").normal_(std=2, generator=generator).float()
    # Low logits show a term in the divisor, and large ones a cap.
    router.weight[:, 0], x[:, 0], x[::2, 0] = 1, 0, -10
    bias = torch.empty(num_experts, device="cpu").normal_(std=0.1, generator=generator).float()
    biases = [bias][: len(_arguments_of(router)) - 1]
    outputs, large = router.forward(x, *biases), router.forward(100 * x, *biases)
    if not isinstance(outputs, tuple):
        return None
    if gives_ids_first := not outputs[0].is_floating_point():
        outputs, large = outputs[::-1], large[::-1]
    if [each.shape[-1] for each in outputs] != [num_experts, topk, topk]:
        return None
    logits = torch.nn.functional.linear(100 * x, router.weight, getattr(router, "bias", None))
    if outputs[2].is_floating_point() or not torch.allclose(large[0], logits, atol=1e-2):
        return None

    def by_expert(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits, dtype=torch.float64).scatter(1, ids.long(), weights.double())

    for rule in _candidates(router, topk):
        expected = reference.route(x, **_operands(router, rule, bias if biases else None))
        if torch.allclose(by_expert(outputs[2], outputs[1]), by_expert(*expected), rtol=5e-5, atol=0):
            return _Form(rule, gives_ids_first)
    return None
