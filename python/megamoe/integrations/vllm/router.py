"""Puts `megamoe.route` in the place of a loaded model's gates and top-k kernels, where that computes the same."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import megamoe
from megamoe._router.rule import Rule
from megamoe.integrations.vllm.generic_layer import ServedMethod
from megamoe.integrations.vllm.mega_layer import MegaMoEExperts
from megamoe.integrations.vllm.mega_routing import Routed, passing_on_routed, physical_ids

# These call their gate themselves, on their experts' tokens, and hand the logits straight to vLLM's layer.
_GATE_OF_BLOCK = {
    **dict.fromkeys(("Glm4MoE", "GraniteMoeMoE", "MiMoV2MoE", "MiniMaxM2MoE", "MiniMaxM3MoE", "MixtralMoE"), "gate"),
    "MLPBlock": "router",  # gpt-oss
}
# These do too, but their experts may see a projection of the tokens. So the tokens travel in the logits' place.
_LATENT_BLOCKS = ("KimiMoE", "NemotronHMoE")
_RUNNERS = ("MoERunner", "LatentMoERunner")
_PLAIN_GATES = ("GateLinear", "ReplicatedLinear")


def rule_of(router: Any) -> Rule | None:
    """What one of vLLM's routers does with the logits, if `route` can. The class must be vLLM's very own."""
    kind = type(router).__name__ if type(router).__module__.startswith(base_router.__package__ or "") else None
    extras = "bias_vl", "_hash_indices_table", "custom_routing_function"
    if any(getattr(router, name, None) is not None for name in extras):
        return None
    if kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"):
        return None
    rule = Rule(router.top_k, router.scoring_func, renormalize=router.renormalize)
    if kind == "FusedTopKRouter":
        return rule
    rule, has_bias = rule._replace(scale=router.routed_scaling_factor), router.e_score_correction_bias is not None
    if kind == "GroupedTopKRouter" or getattr(router, "use_grouped_topk", False):
        # With no bias, a group's score is that of its best alone.
        drops_groups = router.topk_group < router.num_expert_group
        rule = rule._replace(num_groups=router.num_expert_group, topk_groups=router.topk_group)
        return rule if has_bias or not drops_groups else None
    ignores_both = kind == "CPURouter" and rule.scoring == "softmax"
    return None if ignores_both and (has_bias or rule.scale != 1) else rule


def _fits(rule: Rule, gate: Any, hidden: int) -> bool:
    if type(gate).__name__ not in _PLAIN_GATES or not isinstance(weight := getattr(gate, "weight", None), torch.Tensor):
        return False
    return len(weight) == gate.output_size and rule.can_read(weight, hidden) and not gate.skip_bias_add


def _route(rule: Rule, gate: Any, selection_bias: torch.Tensor | None, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """In vLLM's order. It reads the parameters anew each time, since a reload may replace them."""
    options = {"selection_bias": selection_bias, "gate_bias": gate.bias, **rule._asdict()}
    ids, weights = megamoe.route(x, gate.weight, is_padding=base_router.get_moe_padding_mask(len(x)), **options)
    return weights, ids


def _skip_gate(gives_a_pair: bool, x: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, None]:
    """Its logits have no columns, so that any code which does read them fails."""
    logits = x.new_empty((x.shape[0], 0))
    return (logits, None) if gives_a_pair else logits


def _hand_on_tokens(x: torch.Tensor) -> tuple[torch.Tensor, None]:
    return x, None


def _take_generic(block: Any, runner: Any) -> bool:
    is_latent = type(block).__name__ in _LATENT_BLOCKS
    gate: Any = (
        block.gate if is_latent else runner.gate or getattr(block, _GATE_OF_BLOCK.get(type(block).__name__, ""), None)
    )
    router, moe = runner.router, runner.moe_config
    sees_other_tokens = (runner.routed_input_transform is not None and not is_latent) or moe.pcp_size > 1
    if sees_other_tokens or runner._fse_fuse_gate or (rule := rule_of(router)) is None:
        return False
    if not _fits(rule, gate, gate.input_size if is_latent else moe.hidden_dim):
        return False

    def compute_routing(
        hidden_states: torch.Tensor, router_logits: torch.Tensor, *arguments: object, **options: object
    ) -> tuple[torch.Tensor, ...]:
        bias = getattr(router, "e_score_correction_bias", None)
        return _route(rule, gate, bias, router_logits if is_latent else hidden_states)

    router._compute_routing = compute_routing
    if router.eplb_state is not None:
        router._apply_eplb_mapping = lambda ids: physical_ids(ids, router.eplb_state)
    gate.forward = _hand_on_tokens if is_latent else partial(_skip_gate, gate.return_bias)
    return True


def _deepseek_v4_forward(
    block: Any, rule: Rule, hidden_states: torch.Tensor, *arguments: object, **options: object
) -> Any:
    weights, ids = _route(rule, block.gate, block.gate.e_score_correction_bias, hidden_states)
    return block.experts(hidden_states, weights, ids, block.shared_experts)


def _take_deepseek_v4(block: Any, experts: MegaMoEExperts) -> bool:
    """Hash layers and a bias for images stay with vLLM."""
    if block.gate.tid2eid is not None or block.gate.bias_vl is not None:
        return False
    rule = Rule(experts.top_k, block.scoring_func, renormalize=block.renormalize, scale=block.routed_scaling_factor)
    if fits := _fits(rule, block.gate, experts.hidden_size):
        block.forward = partial(_deepseek_v4_forward, block, rule)
    return fits


def _route_in_gate(block: Any, rule: Rule, top_k: str = "fused_grouped_topk", unused_results: int = 0) -> bool:
    """The block's own forward stays, with whatever it runs on another stream. It calls the function named `top_k`."""
    gate = block.gate

    def forward(x: torch.Tensor) -> tuple[Routed, None]:
        results = _route(rule, gate, getattr(gate, "e_score_correction_bias", None), x)
        return Routed((*results, *[None] * unused_results)), None

    if fits := _fits(rule, gate, gate.input_size):
        names = vars(sys.modules[type(block).forward.__module__])
        gate.forward, names[top_k] = forward, passing_on_routed(names[top_k])
    return fits


def _take_kimi_k3(block: Any, experts: MegaMoEExperts) -> bool:
    scoring, groups = block.moe_router_activation_func, (block.num_expert_group, block.topk_group)
    return _route_in_gate(
        block, Rule(experts.top_k, scoring, *groups, block.moe_renormalize, block.routed_scaling_factor)
    )


def _take_glm5_next(block: Any, experts: MegaMoEExperts) -> bool:
    rule = Rule(experts.top_k, "sigmoid", renormalize=block.mega_renormalize, scale=block.routed_scaling_factor)
    return _route_in_gate(block, rule)


def _take_qwen4_exp(block: Any, experts: MegaMoEExperts) -> bool:
    return _route_in_gate(block, Rule(block.top_k, renormalize=block.renormalize), "fused_topk", unused_results=1)


# On the Mega MoE layer, each model has routing code of its own.
_MEGA_BLOCKS = {
    "vllm.models.deepseek_v4.nvidia.model:DeepseekV4MoE.forward": _take_deepseek_v4,
    "vllm.models.kimi_k3.nvidia.model:KimiMoE.forward": _take_kimi_k3,
    "vllm.models.glm5next.common.model:Glm5NextMoE.forward": _take_glm5_next,
    "vllm.models.qwen4_exp.nvidia.mega_moe:Qwen4ExpMegaMoeBlock.forward": _take_qwen4_exp,
}


def _way_to_take(block: Any, layer: Any) -> Callable[[Any, Any], bool] | None:
    if isinstance(layer, MegaMoEExperts):
        forward = type(block).forward
        return _MEGA_BLOCKS.get(f"{forward.__module__}:{forward.__qualname__}")
    is_known = isinstance(layer, MoERunner) and type(layer).__name__ in _RUNNERS
    return _take_generic if is_known and isinstance(layer.routed_experts.quant_method, ServedMethod) else None


def take_over(models: list[torch.nn.Module]) -> int:
    """Before anything is compiled or captured. Returns the number of layers that `route` now serves."""
    blocks = torch.nn.ModuleList(models).modules()
    return sum(
        take(block, layer) for block in blocks for layer in block.children() if (take := _way_to_take(block, layer))
    )
