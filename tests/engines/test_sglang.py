"""The recipe in examples/, applied to SGLang's own module by its own hook registry. It needs SGLang installed."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layers import CLAMP, Layer, assert_same_bits
from sglang.srt.layers.moe import mega_moe as route
from sglang.srt.plugins.hook_registry import HookRegistry

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import sglang_plugin

    sglang_plugin.register()
    HookRegistry.apply_hooks()
    dist.init_process_group("gloo", f"file://{tmp_path_factory.mktemp('sglang')}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_the_hooks_serve_a_layer(group):
    layer, experts = Layer(DEVICE), torch.nn.Module()
    experts._mega_moe_weights_built = False
    for name, (codes, exponents) in (("w13", layer.w1), ("w2", layer.w2)):
        experts.register_parameter(f"{name}_weight", torch.nn.Parameter(codes.view(torch.int8), requires_grad=False))
        scales = torch.nn.Parameter(torch.exp2(exponents - 127.0), requires_grad=False)
        experts.register_parameter(f"{name}_weight_scale_inv", scales)
    assert not route.is_mega_moe_experts_ready(experts)
    for _ in range(2):
        route.build_mega_moe_experts_weights(experts)
    assert route.is_mega_moe_experts_ready(experts)

    def get_buffer(mma_type="fp8xfp4"):
        sizes = {"num_max_tokens_per_rank": 32, "num_topk": 2, "hidden": 256, "intermediate_hidden": 128}
        return route._get_mega_moe_symm_buffer(group, num_experts=8, **sizes, num_shared_experts=0, mma_type=mma_type)

    def run(x, ids, weights, **options):
        sizes = {"hidden_size": 256, "intermediate_size": 128, "top_k": 2, "num_tokens": len(x)}
        options = {"buf": get_buffer(), "shared_l1_weights": None, "routing_in_buffer": False} | options
        return route.run_mega_routed_experts(experts, x, ids, weights, **sizes, activation_clamp=CLAMP, **options)

    inputs = layer.inputs(20)
    scaled = inputs._replace(topk_weights=inputs.topk_weights * 2.5)
    assert_same_bits(run(*inputs, routed_scaling_factor=2.5), layer.expected(scaled))
    assert run(inputs.x[:0], None, None).shape == (0, 256)
    assert get_buffer() is get_buffer()
    with pytest.raises(NotImplementedError, match="shared_l1_weights"):
        run(*inputs, shared_l1_weights=layer.l1)
    with pytest.raises(NotImplementedError, match="mma_type is 'fp8xfp8'"):
        get_buffer("fp8xfp8")
