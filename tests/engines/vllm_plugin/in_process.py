"""Builds and loads vLLM's models in this process, without an engine. Only their MoE blocks are run."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cpu":
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # vLLM reads it on import.

from megamoe import reference, testing  # noqa: E402
from megamoe.integrations.vllm import take_over  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from serving.checkpoints import Sizes  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402
from vllm import ModelRegistry, distributed  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.models.utils import WeightsMapper  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402

SIZES = Sizes(hidden=256, intermediate=128, experts=8, topk=2, layers=1)
CAPACITY = 64


def block_fp8_in_pytorch(layer, x, bias):
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    return x @ reference.dequantize_block_fp8(layer.weight[None], scales[None].float())[0].T.to(x.dtype)


class Placeholders(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (torch.nn.Module,), {"hf_to_vllm_mapper": WeightsMapper()})


def stand_in_for_the_cpu_build():
    """PyPI's vLLM has no CPU operators. Nothing that is replaced here is part of a MoE layer."""
    kernel = SimpleNamespace(
        input_quant_key=lambda: None, process_weights_after_loading=lambda _: None, apply_weights=block_fp8_in_pytorch
    )
    mock.patch.object(type(current_platform), "check_and_update_config").start()
    # On a processor that has these, vLLM repacks dense weights with its CPU operators.
    for extension in ("amx_tile", "avx512_bf16"):
        mock.patch(f"torch.cpu._is_{extension}_supported", return_value=False).start()
    for function in ("empty_cache", "current_device_index"):
        mock.patch(f"torch.accelerator.{function}", return_value=0).start()
    for function in ("cuda.Event", "accelerator.current_stream", "accelerator.synchronize"):
        mock.patch(f"torch.{function}").start()
    # GLM's and MiniMax's code for images, which needs torchvision.
    towers = (
        "vllm.model_executor.models.glm4_1v",
        "vllm.models.glm5next.common.multimodal",
        "vllm.models.minimax_m3.common.mm_preprocess",
    )
    sys.modules.update({name: Placeholders(name) for name in towers})
    for module in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8"):
        name = f"vllm.model_executor.layers.quantization.{module}.init_fp8_linear_kernel"
        mock.patch(name, return_value=kernel).start()


if DEVICE.type == "cpu":
    stand_in_for_the_cpu_build()


@contextmanager
def ranks(rank=0, data=1, tensor=1, meeting_point="env://"):
    # vLLM's own collectives refuse ranks that share a GPU.
    unused = {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    config = VllmConfig()
    parallel = config.parallel_config
    parallel.enable_expert_parallel, parallel.tensor_parallel_size = True, tensor
    parallel.data_parallel_size, parallel.data_parallel_rank = data, rank // tensor
    distributed.set_custom_all_reduce(False)
    take_over()
    with mock.patch.dict(os.environ, unused), set_current_vllm_config(config):
        distributed.init_distributed_environment(tensor, rank % tensor, meeting_point, 0, "gloo")
        distributed.initialize_model_parallel(tensor)
    yield
    distributed.destroy_model_parallel()


def edited(folder, target, tensors=None, **changes):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    if tensors is not None:
        save_file(tensors, target / "model.safetensors")
    return target


def configure(folder, **arguments):
    # Given the class, vLLM starts no process to look at it.
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    if hasattr(lazy := ModelRegistry.models[architecture], "module_name"):
        ModelRegistry.register_model(architecture, resolve_name(f"{lazy.module_name}:{lazy.class_name}"))
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "enable_expert_parallel": True, "max_num_seqs": 4}
    defaults |= {"max_model_len": CAPACITY, "max_num_batched_tokens": CAPACITY, "distributed_executor_backend": "mp"}
    return EngineArgs(str(folder), **defaults | arguments).create_engine_config()


def load(config):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def block_of(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def tokens(count, seed=0, hidden=SIZES.hidden):
    return torch.randn(count, hidden, generator=torch.Generator().manual_seed(seed)).bfloat16().to(DEVICE)


def run(config, block, x, *arguments, **context):
    with torch.inference_mode(), set_current_vllm_config(config), set_forward_context(None, config, len(x), **context):
        return block(x, *arguments)


def run_experts(block, inputs):
    """Past the router, so that the routing is the test's."""
    experts, arguments = block.experts, (inputs.x, inputs.topk_weights, inputs.topk_idx)
    with torch.inference_mode():
        return experts.routed_experts.forward_modular(*arguments) if hasattr(experts, "router") else experts(*arguments)


def launches_of(call):
    call()
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]


def assert_matches_transformers(folder, x, y):
    """transformers reads the checkpoint itself, and computes the whole block with its own router."""
    with mock.patch("torch.cuda.is_available", return_value=False), torch.no_grad():  # So it dequantizes.
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        expected = model.model.layers[0].mlp(x[None].cpu())
    assert_close(y.cpu(), (expected[0] if isinstance(expected, tuple) else expected)[0])


def assert_close(y, expected):
    """Routers round differently, so a near tie may send one token of a batch to another expert."""
    errors = (y.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    others = errors.argsort()[:-1]
    assert y.isfinite().all() and testing.relative_error(y[others], expected[others]) <= testing.REFERENCE_LIMIT
