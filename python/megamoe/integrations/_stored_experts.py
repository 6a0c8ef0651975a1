"""Reads a transformers model's experts from its checkpoint, for the encodings that transformers does not keep."""

import os
import re
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from megamoe._runtime.checks import FLOATS
from megamoe.checkpoint import Checkpoint, CheckpointError, Sizes
from megamoe.checkpoint.names import layer_number
from megamoe.integrations._experts_module import ExpertsModule

Source = str | os.PathLike[str] | Checkpoint

_ROUTER = re.compile(r"(?:gate|router)(?:\.layer|\.proj)?\.weight")
_ONE_BF16_STEP = 2.0**-7
_NAME_ITS_OWN = "pass the checkpoint that the model was loaded from, and any revision as Checkpoint(id, revision=...)"


class StoredExperts:
    """Raises unless the checkpoint is that of the model."""

    def __init__(self, source: Source, modules: list[ExpertsModule]) -> None:
        if not isinstance(source, str | os.PathLike | Checkpoint):
            raise TypeError(f"checkpoint is {source!r}; pass a folder, an id on the Hugging Face Hub, or a Checkpoint")
        if source == "":
            raise ValueError("the model does not say where it was loaded from; pass that as checkpoint")
        self._checkpoint = checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
        self._check_the_rest_was_read()
        self._layers = {}
        for experts in modules:
            found = layers_matching(checkpoint, experts)
            if len(found) != 1:
                raise CheckpointError(
                    f"checkpoint has {len(found)} layers that could be {experts.name}; {_NAME_ITS_OWN}"
                )
            self._check(experts, found[0])
            self._layers[experts.name] = found[0]

    def _check_the_rest_was_read(self) -> None:
        """With a quantizer that it does not know, transformers takes FP8 codes for values, and drops their scales."""
        if (self._checkpoint.config.get("quantization_config") or {}).get("quant_method") in AUTO_QUANTIZER_MAPPING:
            return
        for name in self._checkpoint.tensor_names:
            if name.endswith(".weight_scale") and ".experts." not in name and not name.startswith("mtp."):
                raise NotImplementedError(
                    f"checkpoint has {name}, which transformers does not read, and megamoe runs only the routed "
                    "experts; serve this model with vLLM"
                )

    def _check(self, experts: ExpertsModule, layer: str) -> None:
        if experts.is_sharded:
            raise ValueError(
                f"transformers has split {experts.name}; with checkpoint, load the whole model and pass group"
            )
        sizes = Sizes(experts.num_experts, experts.hidden, experts.intermediate)
        if (stored := self._checkpoint.sizes(layer)) != sizes:
            raise CheckpointError(f"checkpoint has {stored} in {layer}, and the model {sizes}; {_NAME_ITS_OWN}")
        routers = [each for name, each in experts.parent.named_parameters() if _ROUTER.fullmatch(name)]
        names = [name for name in self._checkpoint.tensor_names if _ROUTER.fullmatch(name.removeprefix(f"{layer}."))]
        for router, name in zip(routers, names, strict=False):
            if _differ(router.detach(), self._checkpoint.read_tensor(name)):
                raise CheckpointError(f"{name} in checkpoint is not the model's router; {_NAME_ITS_OWN}")

    def read(self, experts: ExpertsModule, own: range, device: torch.device, encoding: str | None) -> dict[str, Any]:
        """As keywords of MegaMoE."""
        try:
            return self._checkpoint.read_experts(self._layers[experts.name], own, device, quantize=encoding)._asdict()
        except CheckpointError as error:
            raise CheckpointError(str(error).replace("pass quantize=", "pass encoding=")) from None


def layers_matching(checkpoint: Checkpoint, experts: ExpertsModule) -> list[str]:
    """By number, since transformers renames some tensors as it loads them."""
    layers = (layer for layer in checkpoint.layers if layer not in checkpoint.prediction_layers)
    return [layer for layer in layers if layer_number(layer, None) == layer_number(experts.name, None)]


def _differ(loaded: torch.Tensor, stored: torch.Tensor) -> bool:
    """Beyond a change of dtype. A router that is quantized or offloaded cannot tell."""
    if loaded.is_meta or loaded.dtype not in FLOATS or stored.dtype not in FLOATS:
        return False
    return loaded.shape != stored.shape or not loaded.cpu().float().allclose(stored.float(), _ONE_BF16_STEP, 1e-7)
