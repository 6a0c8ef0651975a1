"""The MoE blocks of models that can use either of vLLM's layers, each read by its model's own load_weights.

The rest of such a model needs a GPU's operators even to be built, so a bare instance holds the one block.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from checkpoints import block_fp8, deepseek, deepseek_shared, kimi, projections
from in_process import DEVICE, SIZES, configure
from layers import CLAMP, Layer
from megamoe.bench.models import Storage, Variant
from megamoe.weights import transform_weights_for_mega_moe
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.models.deepseek_v4.nvidia import model as deepseek_v4
from vllm.models.glm5next.common import model as glm5_next
from vllm.models.kimi_k3.nvidia import model as kimi_k3
from vllm.models.qwen4_exp.nvidia import mega_moe as qwen4_exp
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.utils.torch_utils import set_default_torch_dtype

MEGA, GENERIC = "deep_gemm_mega_moe", "auto"
SHAPE = {"hidden_size": SIZES.hidden, "moe_intermediate_size": SIZES.intermediate}
LONG_NAMES = ("gate_proj", "up_proj", "down_proj")


class Built(NamedTuple):
    config: object
    model: torch.nn.Module
    block: torch.nn.Module


class Family:
    member, stems, storage, variant = "mlp", LONG_NAMES, Storage("block_fp8"), Variant(activation_clamp=CLAMP)
    store = store_shared = staticmethod(block_fp8)

    def layer(self, seed=0):
        return Layer(DEVICE, seed=seed, variant=self.variant, storage=self.storage)

    def tensors(self, layer):
        """Every tensor of codes comes before any scales, as it may in a file."""
        prefix, tensors = f"layers.0.{self.member}", {}
        for expert in range(layer.experts):
            for stem, pair in zip(self.stems, projections(layer.w1, layer.w2, expert), strict=True):
                tensors |= self.store(f"{prefix}.experts.{expert}.{stem}", *pair)
        if layer.stored_shared:
            for stem, pair in zip(self.stems, projections(*layer.stored_shared.values(), 0), strict=True):
                tensors |= self.store_shared(f"{prefix}.shared_experts.{stem}", *pair)
        return sorted(((name, tensor.cpu()) for name, tensor in tensors.items()), key=lambda item: "scale" in item[0])

    def build(self, checkpoint, backend, device=DEVICE, **arguments):
        config = self.configure(checkpoint, **arguments)
        config.kernel_config.moe_backend = backend
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), device:
            block = self.block(config, f"layers.0.{self.member}")
            model = object.__new__(self.model_class)
            torch.nn.Module.__init__(model)
            model.layers = torch.nn.ModuleList([torch.nn.ModuleDict({self.member: block})])
            vars(model).update(config=config.model_config.hf_text_config, quant_config=config.quant_config)
            vars(model).update(self.members(backend))
            torch.manual_seed(0)
            for name, parameter in block.named_parameters():
                if parameter.dtype in (torch.bfloat16, torch.float32) and "scale" not in name:
                    parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
            record_metadata_for_reloading(model)
        return Built(config, model, block)

    def load(self, built, layer):
        with set_current_vllm_config(built.config):
            built.model.load_weights(self.tensors(layer))
            process_weights_after_loading(built.model, built.config.model_config, DEVICE)
        return built

    def configure(self, checkpoint, **arguments):
        config = configure(checkpoint("qwen3"), **arguments)
        config.model_config.hf_config = config.model_config.hf_text_config = self.hf_config()
        config.model_config._architecture, config.quant_config = self.architecture, self.quant_config()
        return config

    def quant_config(self):
        return Fp8Config(True, weight_block_size=[128, 128])

    def members(self, backend):
        return {"process_weights_after_loading": None}


class DeepseekV4(Family):
    model_class, member, stems = deepseek_v4.DeepseekV4Model, "ffn", ("w1", "w3", "w2")
    storage, store, store_shared = Storage("mxfp4", "block_fp8"), staticmethod(deepseek), staticmethod(deepseek_shared)

    def layer(self, seed=0):
        layer = super().layer(seed)
        for name, (codes, scales) in layer.stored_shared.items():
            layer.stored_shared[name] = codes, scales.to(torch.float8_e8m0fnu).float()
        packed = transform_weights_for_mega_moe(*layer.stored_shared.values())
        layer.options |= dict(zip(layer.stored_shared, packed, strict=True))
        return layer

    def tensors(self, layer):
        renamed = deepseek_v4._make_deepseek_v4_weights_mapper("fp4").apply(super().tensors(layer))
        return [(name.removeprefix("model."), tensor) for name, tensor in renamed]

    def configure(self, checkpoint, **arguments):
        return configure(checkpoint("deepseek-v4"), **arguments)

    def block(self, config, prefix):
        return deepseek_v4.DeepseekV4MoE(config, prefix, num_hash_layers=0)

    def members(self, backend):
        return super().members(backend) | {"start_layer": 0, "end_layer": 1, "use_sequence_parallel": False}


class KimiK3(Family):
    model_class, architecture = kimi_k3.KimiLinearModel, "KimiK3ForConditionalGeneration"
    member, stems, storage, store = "block_sparse_moe", ("w1", "w3", "w2"), Storage("mxfp4"), staticmethod(kimi)
    variant = Variant("situ", None, 4.0, 25.0)
    quant_config = Mxfp4Config

    def hf_config(self):
        experts = {"num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 1, "latent_moe_use_norm": True}
        situ = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
        return KimiLinearConfig(**SHAPE | experts | situ, routed_expert_hidden_size=SIZES.hidden)

    def block(self, config, prefix):
        return kimi_k3.KimiMoE(config.model_config.hf_config, config, config.quant_config, prefix)


class Glm5Next(Family):
    model_class, architecture = glm5_next.Glm5NextModel, "Glm5NextForCausalLM"
    storage = Storage("block_fp8", "block_fp8")

    def hf_config(self):
        experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": CLAMP}
        routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "mla_use_nope": False}
        return AutoConfig.for_model("glm5_next_text", **SHAPE | experts | routing)

    def block(self, config, prefix):
        return glm5_next.Glm5NextMoE(config.model_config.hf_config, config.parallel_config, config.quant_config, prefix)

    def members(self, backend):
        return {"use_mega_moe": backend == MEGA, "fused_shared_expert_layers": ()} | super().members(backend)


class Qwen4Exp(Family):
    architecture, variant = "Qwen4ExpForCausalLM", Variant(activation_clamp=None)

    class model_class(torch.nn.Module):
        def load_weights(self, weights):
            return AutoWeightsLoader(self).load_weights(weights)

    def hf_config(self):
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 128}
        return SimpleNamespace(**SHAPE | experts, norm_topk_prob=True, hidden_act="silu")

    def quant_config(self):
        plain = [f"layers.0.mlp.shared_expert.{name}" for name in (*LONG_NAMES, "gate_up_proj")]
        return Fp8Config(True, weight_block_size=[128, 128], ignored_layers=plain)

    def block(self, config, prefix):
        return qwen4_exp.Qwen4ExpMegaMoeBlock(config, prefix)


FAMILIES = {"deepseek-v4": DeepseekV4(), "kimi-k3": KimiK3(), "glm5-next": Glm5Next(), "qwen4-exp": Qwen4Exp()}
