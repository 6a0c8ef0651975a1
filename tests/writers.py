"""Checkpoints that other projects' tools write, and what those tools read back."""

import copy
import json
import re
from types import SimpleNamespace

import megamoe
import torch
import transformers
from megamoe import testing
from megamoe.checkpoint import Checkpoint
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 128, "intermediate_size": 192}
_DEEPSEEK = {"n_routed_experts": 4, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
_DENSE_FIRST = _DEEPSEEK | {"first_k_dense_replace": 1, "intermediate_size": 384, "q_lora_rank": 128}
_NEMOTRON = _DEEPSEEK | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 256}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "minimax_m2": {"num_local_experts": 4},
    "minimax_m3_vl_text": {"num_local_experts": 4, "shared_intermediate_size": 128, "dense_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": _QWEN | {"mlp_only_layers": [0]},
    "qwen3_vl_moe_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | {"shared_expert_intermediate_size": 128, "layer_types": ["full_attention"] * 2},
    "deepseek_v3": _DENSE_FIRST | {"n_shared_experts": 2},
    "deepseek_v32": _DENSE_FIRST,
    "deepseek_v4": _DEEPSEEK | {"swiglu_limit": 1.5, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2},
    "glm4_moe": _DENSE_FIRST | {"head_dim": 128},
    "glm_moe_dsa": _DENSE_FIRST,
    "kimi_linear": _DEEPSEEK | {"num_experts": 4, "num_experts_per_token": 2},
    "mimo_v2_flash": _DEEPSEEK,
    "gemma4_text": _QWEN | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
    "nemotron_h": _NEMOTRON,
    "nemotron_h latent": _NEMOTRON | {"moe_latent_size": 128},
    "step3p5": _DEEPSEEK
    | {
        "mlp_layer_types": ["sparse"] * 2,
        "share_expert_dim": 128,
        "sliding_window": 8,
        "swiglu_limits": [0, 1.5],
        "swiglu_limits_shared": [0, 1.5],
    },
    "bailing_hybrid": _DEEPSEEK
    | {
        "num_experts": 4,
        "first_k_dense_replace": 0,
        "expert_swiglu_limit_list": [1.5, 0],
        "share_expert_swiglu_limit_list": [1.5, 0],
    },
}
_OF_EXPERTS = re.compile(r"(\.(experts|shared_experts?|share_expert)\.|\.moe\.\w+_proj)")


def build(family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split()[0], **_SIZES | FAMILIES.get(family, {}) | options)
    if family == "step3p5":  # Only the whole model is saved under the published names.
        vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
        config = transformers.Step3p7Config(text_config=config, vision_config=vision)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model = (transformers.AutoModelForCausalLM if has_head else transformers.AutoModel).from_config(
        config, dtype=torch.bfloat16
    )
    for name, weights in model.named_parameters():
        if "expert" in name:  # Large enough for a clamp to act. Rows differ in size, so that a misplaced scale shows.
            weights.data = (torch.randn_like(weights) * (1 + torch.rand_like(weights[..., :1])) / 12).bfloat16()
    return model.eval()


def edit_config(folder, file="config.json", **values):
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def rewrite(folder, quantize):
    """`quantize` maps the experts' matrices to their stored tensors and values. Returns a model with the latter."""
    tensors = load_file(folder / WEIGHTS)
    matrices = {name: tensors.pop(name) for name in list(tensors) if _OF_EXPERTS.search(name) and "bias" not in name}
    config = (folder / "config.json").read_text()
    stored, values = quantize(matrices)
    save_file({name: each.contiguous() for name, each in (tensors | stored).items()}, folder / WEIGHTS)
    return reopen(folder / "plain", config, tensors | values)


def reopen(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(config)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / WEIGHTS)
    kind = getattr(transformers, json.loads(config)["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not [key for key in report["missing_keys"] if "expert" in key]
    return model


def with_transformers_fp8(folder, block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(matrices):
        pairs = {name: Fp8Quantize(quantizer).convert({name: [weights]}) for name, weights in matrices.items()}
        values = {
            name: Fp8Dequantize(quantizer)._dequantize_one(*pair.values(), torch.float32)
            for name, pair in pairs.items()
        }
        edit_config(folder, quantization_config=config.to_dict())
        return {name: tensor for pair in pairs.values() for name, tensor in pair.items()}, values

    return rewrite(folder, quantize)


def _linear_modules(matrices):
    root = torch.nn.Module()
    for name, weights in matrices.items():
        *parents, last, _ = name.split(".")
        owner = root
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, torch.nn.Module())
            owner = getattr(owner, parent)
        owner.add_module(last, torch.nn.Linear(*weights.shape[::-1], bias=False, dtype=weights.dtype))
        getattr(owner, last).weight.data = weights.clone()
    return root


def with_compressed_tensors(folder, scheme, ignore=()):
    """`scheme` is the name of a preset, or the arguments for the weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def calibrate(linear):
        """The smallest and largest of each scale's weights, which llm-compressor would observe."""
        weights, grid = linear.weight.data, (*linear.weight_scale.shape, 1)[:2]
        tiles = weights.reshape(grid[0], len(weights) // grid[0], grid[1], -1)
        getattr(linear, "input_scale", torch.ones(1)).data.fill_(1)
        factor = getattr(linear, "weight_global_scale", None)
        if factor is not None:
            factor.data = generate_gparam(weights.min(), weights.max())
        found = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), linear.quantization_scheme.weights, factor)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(linear, name):
                getattr(linear, name).data.copy_(values.reshape(getattr(linear, name).shape))

    def quantize(matrices):
        groups = (
            {scheme: ["Linear"]} if isinstance(scheme, str) else {"group_0": {"targets": ["Linear"], "weights": scheme}}
        )
        root = _linear_modules(matrices)
        quantization.apply_quantization_config(
            root, quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
        )
        for module in root.modules():
            if hasattr(module, "quantization_scheme"):
                calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(root)
        compressor.compress_model(root)
        compressor.update_config(str(folder))
        stored = {name: tensor.clone() for name, tensor in root.state_dict().items()}
        compressor.decompress_model(root)
        return stored, {name: root.state_dict()[name] for name in matrices}

    return rewrite(folder, quantize)


def with_model_optimizer(folder, model, preset, only_routed_experts=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model.config.architectures = [type(model).__name__]
    config = model.config.to_json_string()
    recipe = copy.deepcopy(getattr(mtq, preset))
    for name, module in model.named_modules():
        if only_routed_experts and isinstance(module, torch.nn.Linear):
            recipe["quant_cfg"].append({"quantizer_name": f"{name}.*", "enable": False})
    mtq.quantize(model, recipe, lambda each: each(torch.arange(64)[None], use_cache=False))
    export_hf_checkpoint(model, export_dir=folder)
    stored, values = load_file(folder / WEIGHTS), {}
    for name, codes in stored.items():
        if (scale := stored.get(f"{name}_scale")) is None:
            values[name] = codes
            continue
        factor, shape = stored.get(f"{name}_scale_2"), (len(codes), codes.shape[1] * (1 + (codes.dtype == torch.uint8)))
        if factor is not None:
            kind, options = qtensor.NVFP4QTensor, {"double_scale": factor, "block_sizes": {-1: 16}}
        elif scale.dtype == torch.uint8 and codes.dtype == torch.uint8:
            kind, options, scale = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scale.reshape(-1, 1)
        elif scale.dtype == torch.uint8:
            kind, options = qtensor.MXFP8QTensor, {}
        elif scale.dim() == 4:
            kind, options, scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
        else:
            kind, options, scale = qtensor.FP8QTensor, {}, scale.reshape(-1, 1)
        values[name] = kind(torch.Size(shape), torch.float32, codes).dequantize(scale=scale, **options)
    if model.config.model_type == "gemma4_text":  # transformers reads its experts only as stacks.
        for owner in {name.partition(".0.down_proj")[0] for name in stored if ".experts.0.down_proj" in name}:
            gate, up, down = (
                torch.stack([values[f"{owner}.{e}.{stem}_proj.weight"] for e in range(4)])
                for stem in ("gate", "up", "down")
            )
            values |= {f"{owner}.gate_up_proj": torch.cat([gate, up], 1), f"{owner}.down_proj": down}
    return reopen(
        folder / "plain",
        config,
        {name: each for name, each in values.items() if not re.search(r"(input|weight)_scale", name)},
    )


@torch.no_grad()
def assert_loads_as(folder, model, encoding, device="cpu"):
    """Each layer, with any shared expert that can join it, against the model's own modules in float64."""
    checkpoint, model = Checkpoint(folder), model.double()
    model.set_experts_implementation("eager")
    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    experts, hidden, intermediate = checkpoint.sizes()
    shared = [getattr(block, "shared_experts", getattr(block, "shared_expert", None)) for block in blocks]
    fuses = shared[0] is not None and hidden == model.config.get_text_config().hidden_size
    inputs = testing.random_inputs(24, hidden, experts, 2, torch.Generator().manual_seed(0))
    x, ids, weights = inputs.x.double(), inputs.topk_idx.long(), inputs.topk_weights.double()
    sizes, options = (
        (experts, 24, checkpoint.topk(), hidden, intermediate),
        checkpoint.buffer_options(shared_experts=fuses),
    )
    with megamoe.get_symm_buffer_for_mega_moe(None, *sizes, device, **options) as buffer:
        layers = checkpoint.load(buffer, shared_experts=fuses, progress=False)
        for (name, layer), block, beside in zip(layers.items(), blocks, shared, strict=True):
            assert checkpoint.encoding(name) == encoding
            expected = block.experts(x, ids, weights)
            if fuses:
                expected += beside(x) * (
                    block.shared_expert_gate(x).sigmoid() if hasattr(block, "shared_expert_gate") else 1
                )
            takes_bf16 = encoding in ("bf16", "int4", "nvfp4")
            error = testing.relative_error(layer(*(part.to(device) for part in inputs)).cpu(), expected)
            assert error <= (testing.BF16_REFERENCE_LIMIT if takes_bf16 else testing.REFERENCE_LIMIT)
    return checkpoint
