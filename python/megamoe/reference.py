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
    factors, k = _scale_values(scales), values.shape[-1]
    # A last block of 128 may be half full.
    by_blocks = k % 128 == 64 and (scales.dtype == torch.int32 or factors.shape[-1] == k // 128 + 1)
    covered = k + 64 if by_blocks else k
    return values * factors.repeat_interleave(covered // factors.shape[-1], -1)[..., :k]


def dequantize_mxfp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., K / 2] codes and their scales as float64 [..., K]."""
    packed = codes.view(torch.uint8).long()
    nibbles = torch.stack([packed % 16, packed // 16], -1).flatten(-2)
    return _scaled(torch.tensor(_FP4_VALUES, dtype=torch.float64, device=codes.device)[nibbles], scales)


def dequantize_block_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., N, K] E4M3 values, with a scale for each 128 x 128, as float64."""
    factors = scales.float().double().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return values.double() * factors[..., : values.shape[-2], : values.shape[-1]]


def dequantize_weights(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """MXFP4 or block FP8, by the dtype of the codes."""
    return (dequantize_block_fp8 if codes.dtype == torch.float8_e4m3fn else dequantize_mxfp4)(codes, scales)


def dequantize_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """E4M3 rows as float64, with packed UE8M0 scales or FP32 ones for each 128 or each equal part of the row."""
    return _scaled(values.double(), scales)


def swiglu(gate_up: torch.Tensor, activation_clamp: float | None = None) -> torch.Tensor:
    return activate(gate_up, "swiglu", activation_clamp)


def activate(
    gate_up: torch.Tensor,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
) -> torch.Tensor:
    gate, up = gate_up.double().chunk(2, -1)
    limit, alpha, beta = torch.inf if activation_clamp is None else activation_clamp, activation_alpha, activation_beta
    if activation == "swiglu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)
    if activation == "swiglustep":
        return (gate * torch.sigmoid(gate)).clamp(max=limit) * up.clamp(-limit, limit)
    if activation == "situ":
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * (beta * torch.tanh(up / beta) if beta else up)
    raise ValueError(f"activation is {activation!r}; use 'swiglu' or 'swiglustep' or 'situ'")


def _round_to_e4m3(values: torch.Tensor, group_size: int) -> torch.Tensor:
    """Each group under the least power of two that clips none of it."""
    groups = values.unflatten(-1, (-1, group_size))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-126).exp2()
    return ((groups / scales).float().to(torch.float8_e4m3fn).double() * scales).flatten(-2)


class _Exact:
    """What happens to the values at each point where the kernel rounds them."""

    def quantize(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def stage(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def store(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


class _Rounded(_Exact):
    def quantize(self, rows: torch.Tensor) -> torch.Tensor:
        return _round_to_e4m3(rows, 32)

    def stage(self, rows: torch.Tensor) -> torch.Tensor:
        return _round_to_e4m3(rows, rows.shape[-1])

    def store(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.bfloat16().double()


@torch.no_grad()
def moe(
    x: torch.Tensor | _Pair,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    w1: _Pair,
    w2: _Pair,
    *,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    l1_bias: torch.Tensor | None = None,
    l2_bias: torch.Tensor | None = None,
    shared_l1_weights: _Pair | None = None,
    shared_l2_weights: _Pair | None = None,
    first_expert: int = 0,
    rounded: bool = False,
) -> torch.Tensor:
    """What the experts in unpacked `w1` and `w2` add to each token, as float64 [tokens, H].

    They have ids from `first_expert` on, and other ids add nothing. The layer is the sum over ranks, one of
    which is given the shared expert, also unpacked. With `rounded`, tokens, activations and outputs are rounded where
    the kernel rounds them, so that only the order and precision of its sums are left to differ.
    """
    if (shared_l1_weights is None) != (shared_l2_weights is None):
        raise TypeError("one of shared_l1_weights and shared_l2_weights is None; pass both, or neither")
    rounding = _Rounded() if rounded else _Exact()
    tokens = rounding.stage(rounding.quantize(x.double()) if isinstance(x, torch.Tensor) else dequantize_fp8(*x))

    def run_expert(
        rows: torch.Tensor, factors: torch.Tensor, up: _Pair, down: _Pair, expert: int | None
    ) -> torch.Tensor:
        """The shared one has no number, and no biases."""
        gate_up = rows @ dequantize_weights(*up).squeeze(0).T
        if expert is not None and l1_bias is not None:
            gate_up += l1_bias[expert].double()
        hidden = activate(rounding.store(gate_up), activation, activation_clamp, activation_alpha, activation_beta)
        outputs = rounding.stage(rounding.quantize(hidden * factors)) @ dequantize_weights(*down).squeeze(0).T
        if expert is not None and l2_bias is not None:
            outputs += l2_bias[expert].double() * factors
        return rounding.store(outputs)

    y = torch.zeros_like(tokens)
    for expert in range(len(w1[0])):
        rows, choices = (topk_idx == first_expert + expert).nonzero(as_tuple=True)
        if len(rows):
            up, down = (w1[0][expert], w1[1][expert]), (w2[0][expert], w2[1][expert])
            y.index_add_(
                0, rows, run_expert(tokens[rows], topk_weights[rows, choices, None].double(), up, down, expert)
            )
    if shared_l1_weights is not None and shared_l2_weights is not None:
        y += run_expert(tokens, tokens.new_ones(1), shared_l1_weights, shared_l2_weights, None)
    return rounding.store(y)
