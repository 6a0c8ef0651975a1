"""The layer in float64 and plain PyTorch. It shares no code with the kernels, and so none of their mistakes."""

from collections.abc import Callable

import torch

_Pair = tuple[torch.Tensor, torch.Tensor]
_Weights = torch.Tensor | tuple[torch.Tensor, ...]
_FP4_VALUES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]

_SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: logits.logaddexp(torch.zeros_like(logits)).sqrt(),
}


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


def _nibbles(codes: torch.Tensor) -> torch.Tensor:
    packed = codes.view(torch.uint8).long()
    return torch.stack([packed % 16, packed // 16], -1).flatten(-2)


def _fp4_values(codes: torch.Tensor) -> torch.Tensor:
    return torch.tensor(_FP4_VALUES, dtype=torch.float64, device=codes.device)[_nibbles(codes)]


def dequantize_mxfp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., K / 2] codes and their scales as float64 [..., K]."""
    return _scaled(_fp4_values(codes), scales)


def dequantize_nvfp4(codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """[..., N, K / 2] codes, a scale each 16, and factors [..., 1] or [..., N]."""
    return _fp4_values(codes) * scales.double().repeat_interleave(16, -1) * factors.double()[..., None]


def dequantize_int4(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None = None) -> torch.Tensor:
    """[..., K / 2] codes, with a scale and perhaps a zero point for each equal part of K."""
    groups = _nibbles(codes).double().unflatten(-1, (scales.shape[-1], -1))
    zeros = 8 if zero_points is None else zero_points.double()[..., None]
    return torch.flatten((groups - zeros) * scales.double()[..., None], -2)


def dequantize_row_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values.double() * scales.double()


def dequantize_mxfp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., N, K] E4M3 values, with a power of two for each 32 of K in each row, or in each 32 rows."""
    factors = _scale_values(scales).repeat_interleave(32, -1)[..., : values.shape[-1]]
    return values.double() * factors.repeat_interleave(values.shape[-2] // factors.shape[-2], -2)


def dequantize_block_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., N, K] E4M3 values, with a scale for each 128 x 128, as float64."""
    factors = scales.float().double().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return values.double() * factors[..., : values.shape[-2], : values.shape[-1]]


def dequantize_weights(
    codes: torch.Tensor,
    scales: torch.Tensor | None = None,
    *others: torch.Tensor,
    encoding: str | None = None,
) -> torch.Tensor:
    """Without `encoding`, one tensor is itself, and a pair is MXFP4 or block FP8, by the dtype of the codes."""
    parts = (codes,) if scales is None else (codes, scales, *others)
    return _encoding_of(parts, encoding)[0](*parts)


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
    if activation == "relu2":
        return gate_up.double().relu().square()
    gate, up = gate_up.double().chunk(2, -1)
    if activation == "geglu":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    limit, alpha, beta = torch.inf if activation_clamp is None else activation_clamp, activation_alpha, activation_beta
    if activation == "swiglu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)
    if activation == "swiglustep":
        return (gate * torch.sigmoid(gate)).clamp(max=limit) * up.clamp(-limit, limit)
    if activation == "situ":
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * (beta * torch.tanh(up / beta) if beta else up)
    raise ValueError(f"activation is {activation!r}; use 'swiglu' or 'swiglustep' or 'situ' or 'geglu' or 'relu2'")


def _round_to_e4m3(values: torch.Tensor, group_size: int) -> torch.Tensor:
    """Each group under the least power of two that clips none of it."""
    groups = values.unflatten(-1, (-1, group_size))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-126).exp2()
    return torch.flatten((groups / scales).float().to(torch.float8_e4m3fn).double() * scales, -2)


class _Exact:
    """What happens to the values at each point where the kernel rounds them."""

    def quantize(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def stage(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def store(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


class _RoundedToBf16(_Exact):
    def store(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.bfloat16().double()

    quantize = store


class _RoundedToFp8(_RoundedToBf16):
    def quantize(self, rows: torch.Tensor) -> torch.Tensor:
        return _round_to_e4m3(rows, 32)

    def stage(self, rows: torch.Tensor) -> torch.Tensor:
        return _round_to_e4m3(rows, rows.shape[-1])


_Reader = tuple[Callable[..., torch.Tensor], _Exact]
_ENCODINGS: dict[str, _Reader] = {
    "mxfp4": (dequantize_mxfp4, _RoundedToFp8()),
    "block_fp8": (dequantize_block_fp8, _RoundedToFp8()),
    "row_fp8": (dequantize_row_fp8, _RoundedToFp8()),
    "mxfp8": (dequantize_mxfp8, _RoundedToFp8()),
    "mxfp4_bf16": (dequantize_mxfp4, _RoundedToBf16()),
    "mxfp8_bf16": (dequantize_mxfp8, _RoundedToBf16()),
    "row_fp8_bf16": (dequantize_row_fp8, _RoundedToBf16()),
    "bf16": (torch.Tensor.double, _RoundedToBf16()),
    "int4": (dequantize_int4, _RoundedToBf16()),
    "nvfp4": (dequantize_nvfp4, _RoundedToBf16()),
}


def _parts(weights: _Weights) -> tuple[torch.Tensor, ...]:
    return (weights,) if isinstance(weights, torch.Tensor) else tuple(weights)


def _encoding_of(parts: tuple[torch.Tensor, ...], name: str | None) -> _Reader:
    if name is None and len(parts) == 1 and parts[0].is_floating_point() and parts[0].itemsize > 1:
        name = "bf16"
    elif name is None and len(parts) == 2 and parts[0].dtype == torch.float8_e4m3fn:
        name = "block_fp8" if parts[1].shape[-2:] == tuple(-(-size // 128) for size in parts[0].shape[-2:]) else None
    elif name is None and len(parts) == 2 and parts[1].dtype not in (torch.bfloat16, torch.float16):
        name = "mxfp4"
    if name not in _ENCODINGS:
        raise ValueError(f"encoding is {name!r}, which does not say what these weights are; use one of {[*_ENCODINGS]}")
    return _ENCODINGS[name]


@torch.no_grad()
def moe(
    x: torch.Tensor | _Pair,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    w1: _Weights,
    w2: _Weights,
    *,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    l1_bias: torch.Tensor | None = None,
    l2_bias: torch.Tensor | None = None,
    shared_l1_weights: _Weights | None = None,
    shared_l2_weights: _Weights | None = None,
    shared_gate: torch.Tensor | None = None,
    encoding: str | None = None,
    shared_encoding: str | None = None,
    first_expert: int = 0,
    rounded: bool = False,
) -> torch.Tensor:
    """What the experts in unpacked `w1` and `w2` add to each token, as float64 [tokens, H].

    They have ids from `first_expert` on, and other ids add nothing. The layer is the sum over ranks, one of
    which is given the shared expert, also unpacked, and in `encoding` too unless it has its own. With `rounded`,
    tokens, activations and outputs are rounded where the kernel rounds them,
    so that only the order and precision of its sums are left to differ.
    """
    if (shared_l1_weights is None) != (shared_l2_weights is None):
        raise TypeError("one of shared_l1_weights and shared_l2_weights is None; pass both, or neither")
    tokens = x.double() if isinstance(x, torch.Tensor) else dequantize_fp8(*x)

    def run_expert(
        rows: torch.Tensor, factors: torch.Tensor, up: _Weights, down: _Weights, name: str | None, expert: int | None
    ) -> torch.Tensor:
        """The shared one has no number, and no biases."""
        rounding = _encoding_of(_parts(up), name)[1] if rounded else _Exact()
        l1, l2 = (dequantize_weights(*_parts(each), encoding=name).squeeze(0) for each in (up, down))
        gate_up = rounding.stage(rounding.quantize(rows) if isinstance(x, torch.Tensor) else rows) @ l1.T
        if expert is not None and l1_bias is not None:
            gate_up += l1_bias[expert].double()
        hidden = activate(rounding.store(gate_up), activation, activation_clamp, activation_alpha, activation_beta)
        outputs = rounding.stage(rounding.quantize(hidden * factors)) @ l2.T
        if expert is not None and l2_bias is not None:
            outputs += l2_bias[expert].double() * factors
        return rounding.store(outputs)

    y = torch.zeros_like(tokens)
    for expert in range(len(_parts(w1)[0])):
        rows, choices = (topk_idx == first_expert + expert).nonzero(as_tuple=True)
        if len(rows):
            up, down = (tuple(part[expert] for part in _parts(weights)) for weights in (w1, w2))
            factors = topk_weights[rows, choices, None].double()
            y.index_add_(0, rows, run_expert(tokens[rows], factors, up, down, encoding, expert))
    if shared_l1_weights is not None and shared_l2_weights is not None:
        name = shared_encoding or (None if isinstance(shared_l1_weights, torch.Tensor) else encoding)
        shared = run_expert(tokens, tokens.new_ones(1), shared_l1_weights, shared_l2_weights, name, None)
        y += shared if shared_gate is None else shared * shared_gate.double().reshape(-1, 1)
    return y.bfloat16().double() if rounded else y


def route(
    x: torch.Tensor,
    gate: torch.Tensor,
    topk: int,
    scoring: str = "softmax",
    selection_bias: torch.Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    *,
    gate_bias: torch.Tensor | None = None,
) -> _Pair:
    """`megamoe.route` in float64. Where two experts' scores differ by less than FP32 can tell, its choice may too."""
    logits = x.double() @ gate.double().T + (0 if gate_bias is None else gate_bias.double())
    if scoring not in _SCORINGS:
        raise ValueError(f"scoring is {scoring!r}; use {' or '.join(map(repr, _SCORINGS))}")
    scores = _SCORINGS[scoring](logits)
    merits = scores.detach() + (0 if selection_bias is None else selection_bias.detach().double())
    candidates = torch.arange(len(gate), device=x.device).expand(len(x), -1)
    if topk_groups < num_groups:
        group_merits = merits.unflatten(1, (num_groups, -1)).topk(2).values.sum(2)
        groups = group_merits.argsort(dim=1, descending=True, stable=True)[:, :topk_groups].sort().values
        candidates = candidates.unflatten(1, (num_groups, -1)).take_along_dim(groups[..., None], 1).flatten(1)
    ids = candidates.gather(1, merits.gather(1, candidates).argsort(dim=1, descending=True, stable=True)[:, :topk])
    weights = scores.gather(1, ids)
    total = weights.sum(1, keepdim=True)
    return ids, scale * (weights / total.where(total != 0, 1) if renormalize else weights)
