"""The interfaces that DeepGEMM's Mega MoE harness imports, over megamoe's kernels. See docs/deep_gemm.md.

They are submodules, because a top-level `deep_gemm` would capture every DeepGEMM call that an engine makes.
"""

from megamoe.compat import deep_ep, deep_gemm, tilelang_ops
from megamoe.compat._do_bench import do_bench

__all__ = ["deep_ep", "deep_gemm", "do_bench", "tilelang_ops"]
