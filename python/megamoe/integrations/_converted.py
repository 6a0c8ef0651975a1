"""The call of an experts module that `convert` has given a layer."""

from typing import Any

import torch

from megamoe.module import MegaMoE

IMPLEMENTATION = "megamoe"


def run_layer(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    layer: MegaMoE | None = getattr(module, "megamoe", None)
    if layer is None:
        raise RuntimeError(
            f"the experts implementation is {IMPLEMENTATION!r}, but this {type(module).__name__} has not been "
            "converted; load the model with a config of its own, then call megamoe.integrations.transformers.convert"
        )
    run = layer.forward_in_chunks if module.megamoe_chunked else layer
    y: torch.Tensor = run(hidden_states.to(torch.bfloat16), top_k_index, top_k_weights)
    return y.to(hidden_states.dtype)
