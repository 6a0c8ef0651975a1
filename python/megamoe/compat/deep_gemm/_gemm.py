"""The grouped GEMM on unpacked weights, and its layouts."""

import torch

from megamoe import unfused
from megamoe._native import BLOCK_K, GROUP_K, MAX_FEATURES, ROW_ALIGNMENT
from megamoe._runtime.checks import Pair, check_pair, check_range, check_tensor
from megamoe.compat._options import require, require_neutral
from megamoe.compat._rows import aligned, check_alignment, column_major
from megamoe.formats.rounding import exponent_bytes, is_ue8m0
from megamoe.weights import pack_weights

_alignment = 128  # DeepGEMM's, until it is set


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """The alignment that wastes no work."""
    return ROW_ALIGNMENT


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Says where the GEMM finds each expert's first row. It must be the dispatch's `expert_alignment`."""
    global _alignment
    check_alignment("alignment", alignment)
    _alignment = alignment


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: tuple[int, ...],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> torch.Tensor:
    """FP32 powers of two [groups, mn, k / 32] as UE8M0 bytes, four to an int32. Checking them waits for the device."""
    require("recipe", recipe, (1, GROUP_K), (1, 1, GROUP_K))
    require("disable_ue8m0_cast", disable_ue8m0_cast, False)
    check_range("k", k, BLOCK_K, MAX_FEATURES, BLOCK_K)
    rows = (mn,) if num_groups is None else (num_groups, mn)
    if isinstance(sf, torch.Tensor) and sf.dtype == torch.int32:
        return column_major(check_tensor("sf", sf, [torch.int32], (*rows, k // BLOCK_K)))
    check_tensor("sf", sf, [torch.float32, torch.int32], (*rows, k // GROUP_K))
    if not (valid := is_ue8m0(sf)).all():
        place = (~valid).nonzero()[0].tolist()
        raise ValueError(f"sf{place} is {sf[tuple(place)].item()}; use powers of two, as use_ue8m0=True gives")
    return column_major(exponent_bytes(sf).contiguous().view(torch.int32))


def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: torch.Tensor,
    grouped_layout: torch.Tensor,
    *,
    recipe: tuple[int, int, int] | None = None,
    use_psum_layout: bool = False,
    compiled_dims: str = "nk",
    expected_m_for_psum_layout: int | None = None,
    **options: object,
) -> None:
    """Writes each expert's FP8 rows of `a` times its MXFP4 weights in `b` to BF16 `d`.

    `grouped_layout` has the row at which each expert ends. The last two keywords are hints, which change nothing.
    The weights are packed on every call: callers reuse an address for new ones, so a cache would go stale.
    """
    neutral = {"recipe_a": None, "recipe_b": None, "disable_ue8m0_cast": False}
    require_neutral("m_grouped_fp8_fp4_gemm_nt_contiguous", options, **neutral)
    require("recipe", recipe, None, (1, 1, GROUP_K))
    require("use_psum_layout", use_psum_layout, True)
    values, _ = check_pair("a", a, "pass (FP8 values, scales)")
    codes, _ = check_pair("b", b, "pass (FP4 codes, scales), as they were before transform_weights_for_mega_moe")
    experts, columns, _ = check_tensor("b[0]", codes, [torch.int8, torch.uint8], ("experts", "N", "K / 2")).shape
    check_tensor("d", d, [torch.bfloat16], (len(values), columns), codes.device)
    ends = check_tensor("grouped_layout", grouped_layout, [torch.int32], (experts,), codes.device)
    # An expert's padding counts as its rows, which puts the next expert where megamoe looks for it.
    counts = aligned(ends, _alignment).diff(prepend=ends.new_zeros(1))
    unfused.grouped_gemm(a, pack_weights(b), counts, out=d)
