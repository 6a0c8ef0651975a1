"""The layer in float64 and plain PyTorch. It shares no code with the kernels, and so none of their mistakes."""

import torch

_Pair = tuple[torch.Tensor, torch.Tensor]
_FP4_VALUES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def _scale_values(scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype == torch.float32:
        return scales.double()
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 255 for shift in (0, 8, 16, 24)], -1).flatten(-2)
    else:
        exponents = scales.view(torch.uint8)
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan], dtype=torch.float64)
    return powers.to(scales.device)[exponents.long()]


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    factors = _scale_values(scales)
    return values * factors.repeat_interleave(values.shape[-1] // factors.shape[-1], -1)


def dequantize_mxfp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., K / 2] codes and their scales as float64 [..., K]."""
    packed = codes.view(torch.uint8).long()
    nibbles = torch.stack([packed % 16, packed // 16], -1).flatten(-2)
    return _scaled(torch.tensor(_FP4_VALUES, dtype=torch.float64, device=codes.device)[nibbles], scales)


def dequantize_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """E4M3 rows as float64, with packed UE8M0 scales or FP32 ones that divide the row evenly."""
    return _scaled(values.double(), scales)


def swiglu(gate_up: torch.Tensor, activation_clamp: float | None = None) -> torch.Tensor:
    gate, up = gate_up.double().chunk(2, -1)
    if activation_clamp is not None:
        gate, up = gate.clamp(max=activation_clamp), up.clamp(-activation_clamp, activation_clamp)
    return gate * torch.sigmoid(gate) * up


@torch.no_grad()
def moe(
    x: torch.Tensor | _Pair,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    w1: _Pair,
    w2: _Pair,
    *,
    activation_clamp: float | None = None,
    first_expert: int = 0,
) -> torch.Tensor:
    """What the experts in unpacked MXFP4 `w1` and `w2` add to each token, as float64 [tokens, H].

    They have ids from `first_expert` on, and other ids add nothing. The layer is the sum over ranks.
    """
    tokens = x.double() if isinstance(x, torch.Tensor) else dequantize_fp8(*x)
    y = torch.zeros_like(tokens)
    for expert in range(len(w1[0])):
        chosen = topk_idx == first_expert + expert
        rows = chosen.any(1)
        if not rows.any():
            continue
        weights = torch.where(chosen, topk_weights.double(), 0).sum(1, keepdim=True)
        hidden = swiglu(tokens[rows] @ dequantize_mxfp4(w1[0][expert], w1[1][expert]).T, activation_clamp)
        y[rows] += weights[rows] * (hidden @ dequantize_mxfp4(w2[0][expert], w2[1][expert]).T)
    return y
