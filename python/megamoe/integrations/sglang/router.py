"""Puts `megamoe.route` in the place of a block's gate and top-k kernel, where that computes the same.

It enters as the block's custom routing function, so SGLang still masks padding, balances load and adds shared slots.
"""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec

import megamoe
from megamoe._router.rule import Rule

# The scoring, whether there is a bias, and whether there are groups. In other forms SGLang's kernels ignore some.
_FORMS = {("softmax", False, False), ("sigmoid", True, False), ("sigmoid", True, True), ("sqrtsoftplus", True, False)}
_GIVES_A_PAIR = {"MoEGate": False, "ReplicatedLinear": True}


def rule_of(topk: Any) -> Rule | None:
    """Without the scaling factor, which SGLang applies to a custom function's weights."""
    if type(topk) is not TopK or (config := topk.topk_config).custom_routing_function is not None:
        return None
    if (config.scoring_func, config.correction_bias is not None, bool(config.use_grouped_topk)) not in _FORMS:
        return None
    shared_slots = config.num_shared_topk_slots
    if shared_slots and not has_per_rank_fused_shared_slots(shared_slots):  # Its kernel writes those.
        return None
    num_groups, topk_groups = (config.num_expert_group, config.topk_group) if config.use_grouped_topk else (1, 1)
    return Rule(config.top_k - shared_slots, config.scoring_func, num_groups, topk_groups, config.renormalize)


def _fits(rule: Rule, gate: Any, hidden: int) -> bool:
    if type(gate).__name__ not in _GIVES_A_PAIR or not isinstance(getattr(gate, "weight", None), torch.Tensor):
        return False
    has_extras = any(getattr(gate, name, None) is not None for name in ("bias", "e_score_correction_bias_vl"))
    return not has_extras and rule.can_read(gate.weight, hidden)


def _skip_gate(gate: Any, x: torch.Tensor, *arguments: object, **options: object) -> object:
    """Its logits have no rows, so that any code which does read them fails."""
    logits = x.new_empty((0, len(gate.weight)))
    return (logits, None) if _GIVES_A_PAIR[type(gate).__name__] else logits


def _route(rule: Rule, gate: Any, config: Any, hidden_states: torch.Tensor, **options: object) -> object:
    ids, weights = megamoe.route(hidden_states, gate.weight, selection_bias=config.correction_bias, **rule._asdict())
    return weights, ids.int()


def take_over(block: Any) -> bool:
    """Returns whether it did."""
    if get_exec().moe.ep_dispatch_algorithm == "fake":  # That overwrites the logits.
        return False
    if (rule := rule_of(block.topk)) is None or not _fits(rule, block.gate, block.experts.hidden_size):
        return False
    config = block.topk.topk_config
    config.use_grouped_topk, config.custom_routing_function = False, partial(_route, rule, block.gate, config)
    block.gate.forward = partial(_skip_gate, block.gate)
    return True
