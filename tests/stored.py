"""Each form in which a checkpoint may store weights, beyond the two released encodings."""

import megamoe
import torch
from layers import Layer
from megamoe.bench.models import Storage
from megamoe.formats.table import ENCODINGS


def _int4(group_size, dtype, zero_points):
    def quantize(weights):
        codes, scales, *rest = megamoe.quantize_int4(weights, group_size, zero_points)
        return codes, scales.to(dtype), *rest

    return "int4", quantize


def _nvfp4_by_row(weights):
    codes, scales, factors = megamoe.quantize_nvfp4(weights.flatten(0, 1)[:, None])
    return codes.view(*weights.shape[:2], -1), scales.view(*weights.shape[:2], -1), factors.view(weights.shape[:2])


# By name: the encoding, and what rounds floating weights to that form.
FORMS = {
    **{name: (name, ENCODINGS[name].quantize) for name in ("row_fp8", "mxfp8", "mxfp4_bf16", "int4", "nvfp4")},
    "bf16": ("bf16", torch.Tensor.bfloat16),
    "mxfp8-tiles": ("mxfp8", lambda weights: megamoe.quantize_mxfp8(weights, 32)),
    "mxfp8_bf16": ("mxfp8_bf16", megamoe.quantize_mxfp8),
    "row_fp8_bf16": ("row_fp8_bf16", megamoe.quantize_row_fp8),
    "int4-64-fp16": _int4(64, torch.float16, False),
    "int4-32-fp32-zeros": _int4(32, torch.float32, True),
    "nvfp4-rows": ("nvfp4", _nvfp4_by_row),
}


def layer_in(form, device, experts=4, topk=2, hidden=256, intermediate=128, **options):
    encoding, quantize = FORMS[form]
    layer = Layer(device, experts, topk, hidden, intermediate, storage=Storage(encoding), **options)

    def floats(rows, k):
        """Neighbouring groups differ in size, so that a misplaced scale shows."""
        sizes = 2 ** -(2 * torch.rand(experts, rows, k // 16, device=device, generator=layer.generator))
        noise = torch.randn(experts, rows, k, device=device, generator=layer.generator)
        return noise * sizes.repeat_interleave(16, 2) * 3 / k**0.5

    layer.set_weights(
        quantize(floats((1 + layer.gated) * intermediate, hidden)), quantize(floats(hidden, intermediate))
    )
    return layer
