"""What the plug-in relies on in SGLang, checked first: SGLang only logs a hook that it cannot apply."""

import sglang

from megamoe.integrations._plugin import changed_arguments

TESTED_VERSION = "1.0.1"

_ROUTE = "sglang.srt.layers.moe.mega_moe"
BUILD_MODEL = "sglang.srt.model_loader.loader._initialize_model"
ALLOCATE = f"{_ROUTE}.allocate_mega_moe_buffers"
IS_READY = f"{_ROUTE}.is_mega_moe_experts_ready"
SHOULD_USE = f"{_ROUTE}.should_use_mega_moe"
BUFFER_OF_BLOCK = f"{_ROUTE}._mega_moe_buffer"
RUN = f"{_ROUTE}.run_mega_routed_experts"
NEEDS_BUDGET = "sglang.srt.arg_groups.mega_moe_hook.mega_moe_needs_token_budget"
STREAM_OUTPUT = "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output"

_ARGUMENTS = {
    BUILD_MODEL: "model_config load_config quant_config",
    ALLOCATE: "model",
    IS_READY: "experts",
    SHOULD_USE: "moe hidden_states",
    BUFFER_OF_BLOCK: "moe",
    RUN: """
        experts hidden_states topk_ids topk_weights hidden_size intermediate_size top_k num_tokens activation_clamp
        routed_scaling_factor activation num_shared_experts shared_l1_weights shared_l2_weights routing_in_buffer buf
        eplb_load_row min_reserved_num_sms combine_epilogue inputs_staged""",
    NEEDS_BUDGET: "model_arch hf_quant_config quantization",
    STREAM_OUTPUT: "self reqs return_logprob skip_req",
    "sglang.srt.layers.moe.topk.TopKConfig": """
        top_k use_grouped_topk topk_group num_expert_group renormalize shared_experts custom_routing_function
        correction_bias torch_native routed_scaling_factor apply_routed_scaling_factor_on_output
        fused_shared_experts_scaling_factor output_format runner_backend routing_method_type scoring_func
        sqrtsoftplus_log1p fused_gate_packed_ids allow_routed_experts_capture layer_id""",
    "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__": """
        self num_experts hidden_size intermediate_size layer_id top_k num_fused_shared_experts params_dtype
        reduce_results quant_config serves_fused_mxfp4 prefix activation apply_router_weight_on_input
        use_presharded_weights inplace no_combine no_combine_rows routed_scaling_factor gemm1_alpha gemm1_beta
        gemm1_clamp_limit swiglu_limit use_weight_loader_fused with_bias routing_method_type is_gated
        gate_up_interleaved enable_qwen35_fp8_deferred_finalize quant_method uses_expert_location
        allow_fp8_blockwise_tail""",
}


def first_change() -> str | None:
    """How the installed SGLang differs from what the plug-in expects, or None."""
    return changed_arguments(_ARGUMENTS, sglang.__version__)


def installed_version() -> str:
    return str(sglang.__version__)
