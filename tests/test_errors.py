"""Bad input raises before anything is written, and a missing peer ends in an error."""

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import _devices

STATISTICS = "cumulative_local_expert_recv_stats"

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
    ("activation", lambda _: "gelu", r"activation is 'gelu'; use 'swiglu'"),
    ("activation_clamp", lambda _: -1.0, r"activation_clamp is -1.0; use a positive"),
]


@pytest.mark.parametrize("function", [megamoe.moe, megamoe.unfused.moe], ids=["fused", "unfused"])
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
        for name, spoil, message in BAD_ARGUMENTS:
            with pytest.raises((TypeError, ValueError), match=message):
                function(**good | {name: spoil(good.get(name))})
        with pytest.raises(ValueError, match="pass l1 before l2"):
            function(**good | {"l1_weights": layer.l2, "l2_weights": layer.l1})
        with pytest.raises(ValueError, match="transform_weights_for_mega_moe"):
            function(**good | {"l1_weights": layer.w1})
        assert not any(tensor.any() for tensor in (good["out"], good[STATISTICS], buffer.buffer))
        assert function(**good).any()


def test_bad_arguments_of_the_buffer_call(device):
    layer = Layer(device)
    y = torch.zeros(9, 256, dtype=torch.bfloat16, device=device)
    with layer.buffer(8) as buffer:
        with pytest.raises(ValueError, match="y has 9 tokens but the buffer holds 8"):
            megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer)
        with pytest.raises(TypeError, match=r"y has dtype torch\.float16"):
            megamoe.fp8_fp4_mega_moe(y[:8].half(), layer.l1, layer.l2, buffer)
        with pytest.raises(ValueError, match=r"recipe is \(1, 128, 128\); use \(1, 1, 32\)"):
            megamoe.fp8_fp4_mega_moe(y[:8], layer.l1, layer.l2, buffer, recipe=(1, 128, 128))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_experts", 2049),
        ("num_max_tokens_per_rank", 0),
        ("num_max_tokens_per_rank", 2**23 + 1),
        ("num_topk", 33),
        ("hidden", 2880),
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
    monkeypatch.setattr(_devices, "why_unsupported", _devices.why_unsupported.__wrapped__)
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": (8, 0),
        "get_device_name": "A100",
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match=r"device is cuda:0, but the A100 has compute capability 8\.0.* use a Hopper"):
        megamoe.get_symm_buffer_for_mega_moe(None, 8, 4, 2, 128, 128, device="cuda:0")


def test_use_after_destroy(device):
    layer = Layer(device)
    buffer = layer.buffer(4)
    buffer.destroy()
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        layer.call(layer.inputs(4), buffer)


@pytest.mark.parametrize("function", [megamoe.moe, megamoe.unfused.moe], ids=["fused", "unfused"])
def test_a_missing_peer_gives_nan_and_an_error(device, function):
    layer = Layer(device)
    inputs = layer.inputs(5)
    with layer.ranks(2, 5, timeout_s=0.2) as ranks:
        first, second = ranks.buffers
        y = layer.call(inputs, first)
        with pytest.raises(megamoe.CallFailedError, match=r"rank 0 .* routing of rank 1: expected call 1 .fused., saw no"):
            first.check()
        assert y.isnan().all()
        with pytest.raises(megamoe.CallFailedError):
            layer.call(inputs, first, function)

        # The late peer must not take what the failed rank left behind for a result.
        with pytest.raises(megamoe.CallFailedError, match=r"rank 1 .* of rank 0"):
            layer.call(inputs, second, function)
            second.check()

    with layer.buffer(5) as buffer:
        assert_same_bits(layer.call(inputs, buffer), layer.call(inputs, buffer, megamoe.unfused.moe))
