"""The activation of DeepGEMM's unfused baseline."""

import torch

from megamoe import unfused
from megamoe._runtime.checks import Pair, check_tensor
from megamoe.compat._options import require
from megamoe.compat._rows import as_fp8_pair, column_major


def swiglu_apply_weight_to_fp8(
    x: torch.Tensor,
    topk_weights: torch.Tensor | None,
    avail_tokens: torch.Tensor | None,
    num_per_channels: int = 32,
    use_col_major_scales: bool = True,
    round_scale: bool = True,
    ue8m0_scale: bool = True,
    *,
    output_bf16: bool = False,
    clamp_value: float | None = None,
    fast_math: bool = True,
) -> Pair:
    """SwiGLU of BF16 [rows, 2 * I] times each row's weight, as E4M3 and packed UE8M0 scales.

    `avail_tokens`, a device tensor with one element, says how many rows count. The others are unspecified.
    """
    require("num_per_channels", num_per_channels, 32)
    require("round_scale", round_scale, True)
    require("ue8m0_scale", ue8m0_scale, True)
    require("output_bf16", output_bf16, False)
    rows = len(check_tensor("x", x, [torch.bfloat16], ("rows", "2 * I")))
    if topk_weights is None:
        topk_weights = torch.ones(rows, dtype=torch.float32, device=x.device)
    if avail_tokens is None:
        avail_tokens = torch.full((), rows, dtype=torch.int32, device=x.device)
    one = (1,) if isinstance(avail_tokens, torch.Tensor) and avail_tokens.dim() else ()
    count = check_tensor("avail_tokens", avail_tokens, [torch.int32, torch.int64], one, x.device).int().reshape(1)
    staged = unfused.swiglu(x, topk_weights, count, activation_clamp=clamp_value, fast_math=fast_math)
    values, scales = as_fp8_pair(staged)
    return values, column_major(scales) if use_col_major_scales else scales
