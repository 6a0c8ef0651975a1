"""What the router's tests share: published models' forms, random inputs, and the GPU's kernels on the CPU."""

import ctypes

import torch
from megamoe import _native
from megamoe._router.launch import empty_outputs
from megamoe._router.rule import SCORINGS
from simulation import ROOT, build_simulated

# The experts, the biases that it has, and the other keywords.
FORMS = {
    "qwen3": (128, [], {"topk": 8}),
    "qwen1.5": (60, [], {"topk": 4, "renormalize": False}),
    "gpt-oss": (32, ["gate_bias"], {"topk": 4}),
    "v3": (256, ["selection_bias"], {"topk": 8, "scoring": "sigmoid", "num_groups": 8, "topk_groups": 4, "scale": 2.5}),
    "v4": (384, ["selection_bias"], {"topk": 6, "scoring": "sqrtsoftplus", "scale": 1.5}),
    "every expert": (5, ["gate_bias", "selection_bias"], {"topk": 5, "scoring": "sigmoid", "renormalize": False}),
    "odd groups": (35, [], {"topk": 7, "num_groups": 7, "topk_groups": 2}),
    "many groups": (66, ["selection_bias"], {"topk": 32, "num_groups": 33, "topk_groups": 16}),
}


def random_router(form, tokens, hidden, device, gate_dtype=torch.bfloat16):
    """Tokens, and the other arguments as keywords."""
    experts, biases, options = FORMS[form] if isinstance(form, str) else form
    generator = torch.Generator().manual_seed(hidden)
    gate = (torch.randn(experts, hidden, generator=generator) / hidden**0.5).to(device, gate_dtype)
    options = options | {name: (torch.randn(experts, generator=generator) / 20).to(device) for name in biases}
    return torch.randn(tokens, hidden, generator=generator).to(device, torch.bfloat16), {"gate": gate, **options}


def build_simulated_router(folder, sources=ROOT / "csrc"):
    """Returns a function like `route` with `return_logits`. It checks no argument, and takes only FP32 biases."""
    function = build_simulated("router", folder, sources).route
    function.argtypes = [*[ctypes.c_int] * 9, ctypes.c_float, *[ctypes.c_void_p] * 9, ctypes.c_int]
    function.restype = ctypes.c_char_p

    def route(x, gate, topk, scoring="softmax", num_groups=1, topk_groups=1, renormalize=True, scale=1.0, **options):
        sizes = *x.shape, len(gate), gate.dtype == torch.float32
        logits, weights, ids = empty_outputs(x, len(gate), topk)
        num_parts = _native.RouterSizes(*sizes).num_parts
        parts = logits if num_parts == 1 else torch.full((num_parts, *logits.shape), torch.nan)
        tensors = x, gate, *map(options.get, ("gate_bias", "selection_bias", "is_padding")), parts, logits, ids, weights
        rule = SCORINGS.index(scoring), topk, num_groups, topk_groups, renormalize, scale
        addresses = [None if each is None else each.data_ptr() for each in tensors]
        if broken := function(*sizes, *rule, *addresses, options.get("reversed", False)):
            raise AssertionError(broken.decode())
        return ids, weights, logits

    return route
