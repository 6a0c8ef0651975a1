"""Builds and loads SGLang's models in this process, without an engine or a GPU. Only their MoE blocks are run."""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest import mock

import torch
import torch._dynamo
import transformers.modeling_utils
import transformers.processing_utils  # noqa: F401  These look for torchvision, so they come before its stand-in.
from megamoe import reference
from serving.checkpoints import Sizes


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For libraries that SGLang imports, that need PyTorch's CUDA build, and that no MoE block here calls."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("torchvision", "sgl_kernel", "vllm"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, StandIns())
os.environ["SGLANG_OPT_FP8_WO_A_GEMM"] = "0"  # The checkpoints have that matrix of attention in BF16.

from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.configs.device_config import DeviceConfig  # noqa: E402
from sglang.srt.configs.load_config import LoadConfig  # noqa: E402
from sglang.srt.configs.model_config import ModelConfig  # noqa: E402
from sglang.srt.configs.shared_experts import SharedExpertsConfig  # noqa: E402, F401
from sglang.srt.distributed import parallel_state  # noqa: E402
from sglang.srt.layers.moe import mega_moe as route  # noqa: E402
from sglang.srt.layers.moe.utils import initialize_moe_config  # noqa: E402
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer  # noqa: E402, F401
from sglang.srt.model_loader import get_model  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

SIZES = Sizes(hidden=256, intermediate=128, experts=8, topk=2, layers=1)
CAPACITY = 64


def block_fp8_in_pytorch(input, weight, weight_scale, **options):
    return input @ reference.dequantize_block_fp8(weight[None], weight_scale[None].float())[0].T.to(input.dtype)


mock.patch("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu").start()
mock.patch("sglang.srt.models.deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels").start()
mock.patch("sglang.srt.layers.quantization.fp8_utils.triton_w8a8_block_fp8_linear", block_fp8_in_pytorch).start()


def start(meeting_point, rank=0, num_ranks=1):
    """As a scheduler's process does."""
    os.environ |= {"MEGAMOE_SGLANG": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK"] = str(CAPACITY)
    load_plugins()
    sizes = {"tp_size": num_ranks, "ep_size": num_ranks}
    arguments = ServerArgs(model_path="dummy", device="cpu", moe_a2a_backend="megamoe", **sizes)
    with mock.patch("sglang.srt.arg_groups.mega_moe_hook.check_mega_moe_compat"):  # It wants a GPU.
        runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=rank))
    initialize_moe_config()
    parallel_state.init_distributed_environment(num_ranks, rank, meeting_point, 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


def load(folder, load_format="auto", **options):
    """As a model runner does."""
    config = ModelConfig(str(folder), **options)
    model = get_model(
        model_config=config, load_config=LoadConfig(load_format=load_format), device_config=DeviceConfig("cpu")
    )
    route.allocate_mega_moe_buffers(model)
    return model


def block_of(model):
    return model.model.layers[0].mlp


def tokens(count, seed=0):
    return torch.randn(count, SIZES.hidden, generator=torch.Generator().manual_seed(seed)).bfloat16()


@torch.inference_mode()
def run(model, x):
    return block_of(model)(x)
