"""Bad input raises before anything is written, and a missing peer ends in an error."""

import megamoe
import pytest
import torch
from layers import PATHS, Layer
from megamoe import testing, unfused
from megamoe._runtime import devices

STATISTICS = "cumulative_local_expert_recv_stats"


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


BAD_ARGUMENTS = [
    ("x", lambda x: x.float(), r"x has dtype torch.float32; convert it to torch.bfloat16"),
    ("x", lambda x: x[:, :128], r"x has shape \[4, 128\]; pass a tensor of shape \[tokens, 256\]"),
    ("x", lambda x: x.to("meta"), r"x is on meta .* move it"),
    ("x", lambda x: x.repeat(3, 1), r"x has 12 tokens but the buffer holds 8; .* >= 12"),
    ("x", lambda x: x.tolist(), r"x is a list"),
    ("x", lambda x: (x.to(torch.float8_e4m3fn), x[:, :2]), r"x\[1\] has dtype torch.bfloat16"),
    ("topk_idx", lambda ids: ids.short(), r"topk_idx has dtype torch.int16"),
    ("topk_idx", lambda ids: ids[:3], r"topk_idx has shape \[3, 2\]"),
    ("topk_weights", lambda w: w.long(), r"topk_weights has dtype torch.int64"),
    ("topk_weights", lambda w: w[:, :1], r"topk_weights has shape \[4, 1\]"),
    ("l1_weights", lambda l1: l1[0], r"l1_weights is a Tensor, not a pair"),
    ("l1_weights", lambda l1: (l1[0].flatten(2), l1[1]), r"l1_weights .* is not packed"),
    ("l1_weights", lambda l1: (l1[0][:4], l1[1][:4]), r"l1_weights holds 4 experts .* needs 8 experts"),
    ("l2_weights", lambda l2: (l2[0], l2[1].repeat(1, 2, 1, 1)), r"l2_weights is in packed format 2"),
    ("l2_weights", lambda l2: (l2[0], l2[1].bfloat16()), r"l2_weights has dtypes torch.uint8 and torch.bfloat16"),
    ("buffer", lambda buffer: buffer.buffer, r"buffer is a Tensor"),
    ("out", lambda y: y[:3], r"out has shape \[3, 256\]"),
    ("out", lambda y: y.T.contiguous().T, r"out has strides \[1, 4\]; pass a contiguous"),
    (STATISTICS, lambda counts: counts.long(), rf"{STATISTICS} has dtype torch.int64"),
    (STATISTICS, lambda counts: counts[:4], rf"{STATISTICS} has shape \[4\]"),
    ("topk_idx", lambda ids: ids.to("meta"), r"topk_idx is on meta"),
    ("topk_weights", lambda w: w.to("meta"), r"topk_weights is on meta"),
    ("l1_weights", lambda l1: (l1[0].to("meta"), l1[1]), r"l1_weights\[0\] is on meta"),
    ("l1_weights", lambda l1: (misaligned(l1[0]), l1[1]), r"l1_weights\[0\] starts at 0x.*aligned to 16"),
    ("l2_weights", lambda l2: (l2[0], misaligned(l2[1])), r"l2_weights\[1\] starts at 0x.*aligned to 16"),
    ("l2_weights", lambda l2: (l2[0][:1].expand_as(l2[0]), l2[1]), r"l2_weights\[0\] has strides \[0,"),
    ("l2_weights", lambda l2: (l2[0], l2[1][..., :128]), r"l2_weights has shapes .* do not belong together"),
    ("out", lambda y: y.half(), r"out has dtype torch.float16"),
    ("out", lambda y: y.to("meta"), r"out is on meta"),
    ("out", misaligned, r"out starts at 0x.*aligned to 16"),
    (STATISTICS, lambda counts: counts.to("meta"), rf"{STATISTICS} is on meta"),
    (STATISTICS, lambda counts: counts.repeat(2)[::2], rf"{STATISTICS} has strides \[2\]"),
    ("activation", lambda _: "gelu", r"activation is 'gelu'; use 'swiglu'"),
    ("activation_clamp", lambda _: -1.0, r"activation_clamp is -1.0; use a positive"),
]


@pytest.mark.parametrize("function", PATHS)
def test_bad_arguments_write_nothing(device, function):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.buffer(8) as buffer:
        good = inputs._asdict() | {
            "l1_weights": layer.l1,
            "l2_weights": layer.l2,
            "buffer": buffer,
            "out": torch.zeros_like(inputs.x),
            STATISTICS: torch.zeros(8, dtype=torch.int32, device=device),
        }
        for name, corrupt, message in BAD_ARGUMENTS:
            with pytest.raises((TypeError, ValueError), match=message):
                function(**good | {name: corrupt(good.get(name))})
        assert not any(tensor.any() for tensor in (good["out"], good[STATISTICS], buffer.buffer))
        assert function(**good).any()


@pytest.mark.parametrize("function", PATHS)
def test_wrong_weights(device, function):
    layer, wider = Layer(device, hidden=256, intermediate=128), Layer(device, hidden=384, intermediate=128)
    inputs = layer.inputs(4)
    with layer.buffer(4) as buffer:
        for weights, message in [
            ((layer.w1, layer.w2), "l1_weights .* is not packed; pass the result of .*transform_weights_for_mega_moe"),
            ((wider.l1, wider.l2), "l1_weights holds 8 experts of 256 x 384 .* needs 8 experts of 256 x 256"),
            ((layer.l1, wider.l2), "l2_weights holds 8 experts of 384 x 128 .* needs 8 experts of 256 x 128"),
            ((layer.l2, layer.l1), "pass l1 before l2"),
            ((megamoe.pack_weights(layer.w1), layer.l2), r"l1_weights holds .*\(plain\) but .*\(gate and up\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                function(*inputs, *weights, buffer)
    with pytest.raises(ValueError, match=r"pass \[experts, 2 \* I, H\] and then"):
        megamoe.transform_weights_for_mega_moe(layer.w2, layer.w1)
    layer.w1[1][2, 3, 4] = 255
    with pytest.raises(ValueError, match="l1_weights has the scale byte 255, which is NaN at expert 2, row 3, group 4"):
        megamoe.transform_weights_for_mega_moe(layer.w1, layer.w2)


def test_sizes_past_the_limits_are_refused_before_allocating():
    def huge(dtype, *shape):
        return torch.zeros(1, dtype=dtype).expand(shape)

    counts, packed = torch.zeros(1, dtype=torch.int32), Layer(torch.device("cpu"), experts=1).l2
    with pytest.raises(ValueError, match=f"the number of rows in x is {2**31}"):
        unfused.grouped_gemm(huge(torch.bfloat16, 2**31, 128), packed, counts)
    with pytest.raises(ValueError, match=f"the number of rows in gate_up is {2**31}"):
        unfused.swiglu(huge(torch.bfloat16, 2**31, 256), huge(torch.float32, 2**31), counts)
    with pytest.raises(ValueError, match=f"K of weights is {2**40}"):
        megamoe.pack_weights((huge(torch.uint8, 1, 128, 2**39), huge(torch.uint8, 1, 128, 2**35)))
    with pytest.raises(ValueError, match="the number of ranks is 65"):
        megamoe.LocalRanks(65, 65, 2**22, 4, 16384, 128, "cpu")


def test_replaced_inputs_of_the_buffer_are_checked(device):
    layer = Layer(device)
    inputs = layer.inputs(8)
    with layer.buffer(8) as buffer:
        testing.fill_buffer(buffer, megamoe.quantize_fp8(inputs.x), *inputs[1:])
        for name, wrong, message in [
            ("x", inputs.x, r"buffer\.x has dtype torch\.bfloat16"),
            ("x_sf", buffer.x_sf[:, :1], r"buffer\.x_sf has shape \[8, 1\]"),
            ("topk_idx", buffer.topk_idx[:7], r"buffer\.topk_idx has 7 rows but y has 8"),
            ("topk_weights", buffer.topk_weights.to("meta"), r"buffer\.topk_weights is on meta"),
        ]:
            with pytest.MonkeyPatch.context() as patch, pytest.raises((TypeError, ValueError), match=message):
                patch.setattr(buffer, name, wrong)
                megamoe.fp8_fp4_mega_moe(torch.empty_like(inputs.x), layer.l1, layer.l2, buffer)


def test_bad_arguments_of_the_buffer_call(device):
    layer = Layer(device)
    y = torch.zeros(9, 256, dtype=torch.bfloat16, device=device)
    with layer.buffer(8) as buffer:
        with pytest.raises(ValueError, match="y has 9 tokens but the buffer holds 8"):
            megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer)
        with pytest.raises(TypeError, match=r"y has dtype torch\.float16"):
            megamoe.fp8_fp4_mega_moe(y[:8].half(), layer.l1, layer.l2, buffer)
        with pytest.raises(ValueError, match=r"y has strides \[512, 1\]"):
            megamoe.fp8_fp4_mega_moe(y[::2], layer.l1, layer.l2, buffer)
        with pytest.raises(ValueError, match="y starts at"):
            megamoe.fp8_fp4_mega_moe(misaligned(y[:8]), layer.l1, layer.l2, buffer)
        with pytest.raises(ValueError, match=r"recipe is \(1, 128, 128\); use \(1, 1, 32\)"):
            megamoe.fp8_fp4_mega_moe(y[:8], layer.l1, layer.l2, buffer, recipe=(1, 128, 128))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_experts", 2049),
        ("num_max_tokens_per_rank", 0),
        ("num_max_tokens_per_rank", 2**23 + 1),
        ("num_topk", 33),
        ("hidden", 2848),
        ("hidden", 256.0),
        ("intermediate_hidden", 16512),
        ("device", "meta"),
        ("timeout_s", 0),
        ("num_sms", 0),
        ("x_sf_format", "fp16"),
        ("ring_rows", 100),
    ],
)
def test_bad_buffer_arguments(name, value):
    good = {"num_experts": 8, "num_max_tokens_per_rank": 4, "num_topk": 2, "hidden": 128, "intermediate_hidden": 128}
    with pytest.raises(ValueError, match=rf"{name} is '?{value}.*; use "):
        megamoe.get_symm_buffer_for_mega_moe(None, **good | {"device": "cpu", name: value})


def test_another_generation_of_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "why_unsupported", devices.why_unsupported.__wrapped__)
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (8, 0),
        "get_device_name": "A100",
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match=r"device is cuda:0, but the A100 has compute capability 8\.0.* use a Hopper"):
        megamoe.get_symm_buffer_for_mega_moe(None, 8, 4, 2, 128, 128, device="cuda:0")
