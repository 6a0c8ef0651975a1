"""DeepGEMM's Mega MoE, and the grouped GEMM that its harness compares it with."""

from megamoe.compat.deep_gemm import testing, utils
from megamoe.compat.deep_gemm._gemm import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    set_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout,
)
from megamoe.compat.deep_gemm._mega import (
    SymmBuffer,
    fp8_fp4_mega_moe,
    get_symm_buffer_for_mega_moe,
    transform_weights_for_mega_moe,
)

__all__ = [
    "SymmBuffer",
    "fp8_fp4_mega_moe",
    "get_mk_alignment_for_contiguous_layout",
    "get_symm_buffer_for_mega_moe",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "set_mk_alignment_for_contiguous_layout",
    "testing",
    "transform_sf_into_required_layout",
    "transform_weights_for_mega_moe",
    "utils",
]
