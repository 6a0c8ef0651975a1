"""What the plug-in relies on in vLLM, checked before it changes anything there."""

import torch
import vllm

from megamoe.integrations._plugin import changed_arguments

TESTED_VERSION = "0.35.0"

_MOE = "vllm.model_executor.layers.fused_moe"
_MEGA = f"{_MOE}.deep_gemm_mega_moe"

# Each function's or dataclass's arguments, in order.
_ARGUMENTS = {
    f"{_MOE}.config:FusedMoEConfig": """
        num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation
        device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded
        intermediate_size_per_partition_unpadded intermediate_pad moe_backend max_num_tokens elastic_ep_max_dp_size
        has_bias is_lora_enabled has_hash_routing require_decomposed_backend shared_expert_prefix
        skip_final_all_reduce defer_moe_finalize_max_num_tokens swiglu_limit swiglu_alpha swiglu_beta
        activation_situ_beta activation_situ_linear_beta max_capture_size intermediate_size_per_partition
        tp_shard_with_padding rocm_aiter_fmoe_enabled is_fused_shared_expert_requested qat_activation_key
        use_mxfp4_w4a4_dsv4""",
    f"{_MOE}.routed_experts:RoutedExperts.__init__": """
        self layer_name params_dtype moe_config quant_config expert_map_manager ckpt_gate_proj_name
        ckpt_down_proj_name ckpt_up_proj_name is_fused_checkpoint_transposed renormalize use_grouped_topk
        num_expert_group topk_group custom_routing_function scoring_func routed_scaling_factor swiglu_limit
        swiglu_alpha swiglu_beta e_score_correction_bias apply_router_weight_on_input hash_indices_table""",
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": """
        self layer x topk_weights topk_ids shared_experts shared_experts_input""",
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.maybe_roundup_sizes": """
        self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config""",
    f"{_MOE}.modular_kernel:FusedMoEKernel.output_is_reduced": "self",
    f"{_MOE}.runner.moe_runner:MoERunner.__init__": """
        self layer_name moe_config router routed_experts enable_dbo gate shared_experts shared_expert_gate
        routed_input_transform routed_output_transform routed_scaling_factor routed_scale_mode""",
    f"{_MOE}.runner.moe_runner:MoERunner._select_forward": "self",
    f"{_MEGA}:MegaMoEActivation": "name clamp alpha beta",
    f"{_MEGA}:DeepGemmMegaMoEExperts.__init__": """
        self vllm_config num_experts num_local_experts experts_start_idx top_k hidden_size intermediate_size
        activation weight_format shared_experts num_logical_experts fast_math max_num_tokens l2_input_scale prefix""",
    f"{_MEGA}:DeepGemmMegaMoEExperts.weight_loader": """
        self param loaded_weight weight_name shard_id expert_id return_success""",
    f"{_MEGA}:DeepGemmMegaMoEExperts.shared_weight_loader": "self param loaded_weight weight_name",
    f"{_MEGA}:DeepGemmMegaMoEExperts.forward": "self hidden_states topk_weights topk_ids shared_experts",
    f"{_MOE}.router.base_router:BaseRouter._compute_routing": "self hidden_states router_logits indices_type input_ids",
    f"{_MOE}.router.base_router:get_moe_padding_mask": "num_tokens",
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection": "",
    "vllm.model_executor.model_loader.reload.meta:capture_layer_to_meta": "layer",
    "vllm.model_executor.model_loader.reload.trace:TraceTensor.checkpoint": "name shape dtype sink",
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": "self",
    "vllm.v1.worker.ubatching:dbo_current_ubatch_id": "",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.__getattr__": "self attr",
}


def first_change() -> str | None:
    """How the installed vLLM differs from what the plug-in expects, or None."""
    if change := changed_arguments(_ARGUMENTS, vllm.__version__):
        return change
    if not _lets_a_layer_reload_in_place():
        return f"version {vllm.__version__} no longer lets a layer stay out of a layerwise reload"
    return None


def _lets_a_layer_reload_in_place() -> bool:
    from vllm.model_executor.model_loader.reload.meta import capture_layer_to_meta

    layer = torch.nn.Linear(1, 1, device="meta")
    vars(layer)["_skip_layerwise_reload"] = True
    return not any(capture_layer_to_meta(layer))


def installed_version() -> str:
    return str(vllm.__version__)
