"""An expert-parallel mixture-of-experts layer as one kernel."""

from megamoe import reference, training, unfused
from megamoe._layer.sharding import sharded_state_dict
from megamoe._runtime.devices import use_backend
from megamoe._version import __version__
from megamoe.buffer import SymmBuffer, get_symm_buffer_for_mega_moe
from megamoe.failures import CallFailedError
from megamoe.formats.packed import encoding_of
from megamoe.fused import fp8_fp4_mega_moe, moe
from megamoe.local import LocalRanks
from megamoe.module import MegaMoE
from megamoe.placement import map_experts, propose_placement, replica_table
from megamoe.quantize import (
    quantize_block_fp8,
    quantize_fp8,
    quantize_int4,
    quantize_mxfp4,
    quantize_mxfp8,
    quantize_nvfp4,
    quantize_row_fp8,
)
from megamoe.router import route
from megamoe.timeline import record_timeline
from megamoe.weights import (
    pack_weights,
    replace_expert,
    transform_weights_for_mega_moe,
    validate_block_fp8,
    validate_mxfp4,
    validate_weights,
)

__all__ = [
    "CallFailedError",
    "LocalRanks",
    "MegaMoE",
    "SymmBuffer",
    "__version__",
    "encoding_of",
    "fp8_fp4_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "map_experts",
    "moe",
    "pack_weights",
    "propose_placement",
    "quantize_block_fp8",
    "quantize_fp8",
    "quantize_int4",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "quantize_row_fp8",
    "record_timeline",
    "reference",
    "replace_expert",
    "replica_table",
    "route",
    "sharded_state_dict",
    "training",
    "transform_weights_for_mega_moe",
    "unfused",
    "use_backend",
    "validate_block_fp8",
    "validate_mxfp4",
    "validate_weights",
]
