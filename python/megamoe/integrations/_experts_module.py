"""Reads the sizes, activation and weights of a module on transformers' experts interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from megamoe import reference
from megamoe._call.activation import Activation
from megamoe._native import BLOCK_K, BLOCK_ROWS, GROUP_K
from megamoe._runtime.checks import FLOATS, Stored, check_features
from megamoe.formats.encoding import Encoding
from megamoe.formats.table import ENCODINGS, encoding_with_codes
from megamoe.integrations._llama4 import ConvertedMoe, ExpertsView

# What transformers can say of a module's arithmetic. Any other flag of its kind, such as a norm after each expert,
# stands for a step that megamoe would drop.
_KNOWN_FLAGS = ("has_gate", "has_bias")
_FP8_BLOCKS = {(BLOCK_ROWS, BLOCK_K): "block_fp8", (GROUP_K, GROUP_K): "mxfp8", (1, GROUP_K): "mxfp8", (): "row_fp8"}
_TOPK_NAMES = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_WITHIN_ANY_CLAMP, _BEYOND_ANY_CLAMP = 2.0**-8, 2.0**40


class StoredLayout(NamedTuple):
    """How a module keeps floating weights."""

    names: dict[str, str]  # of its tensors, by MegaMoE's
    is_concatenated: bool
    is_transposed: bool

    def as_stored(self, name: str, weights: torch.Tensor) -> torch.Tensor:
        """The inverse of `ExpertsModule.read`."""
        if name.startswith("gate_up") and not self.is_concatenated:
            weights = torch.stack(weights.chunk(2, 1), 2).flatten(1, 2)
        return (weights.mT if self.is_transposed and weights.dim() == 3 else weights).contiguous()


class ExpertsModule:
    """Raises on a module that megamoe would not reproduce. The sizes are this process's, if the module is sharded."""

    def __init__(self, name: str, module: Any, parent: torch.nn.Module, topk: int | None) -> None:
        self.name, self.module, self.parent = name, module, parent
        self.stands_in = _has_packed_experts(parent)
        self._title = f"{name} ({type(module).__name__})"
        if hasattr(module, "megamoe"):
            raise ValueError(f"{self._title} is already converted; convert a model once")
        for flag, value in vars(module).items():
            if flag.startswith("has_") and value is True and flag not in _KNOWN_FLAGS:
                raise self._refusal(f"says {flag}=True")
        self._projections = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        self.activation = self._find_activation()

        down = self._weights("down_proj")
        self.is_sharded = isinstance(module.down_proj, DTensor)
        self.encoding = self._find_encoding(down.dtype) if hasattr(module, "down_proj_scale_inv") else None
        if self.encoding is None and down.dtype not in FLOATS:
            raise self._refusal(f"has {down.dtype} weights")
        if self.is_sharded and "forward" not in vars(module):
            raise ValueError(f"{self._title} is sharded to be gathered for each call; load the model without FSDP")
        if self.is_sharded and module.has_bias and not module.down_proj.placements[0].is_shard(0):
            raise ValueError(
                f"{self._title} has biases, and is split within each expert; load it with expert parallelism"
            )
        self.device = next((each.device for each in (down, *parent.parameters()) if not each.is_meta), down.device)
        self.num_experts, self.hidden = down.shape[:2]
        self.num_in_model = module.down_proj.shape[0] if self.is_sharded else self.num_experts
        self.intermediate = down.shape[2] * (self.encoding.values_per_byte if self.encoding else 1)
        check_features(f"H of {self._title}", self.hidden)
        check_features(f"I of {self._title}", self.intermediate)
        self.topk = self._find_topk(parent) if topk is None else topk

    def require_weights(self) -> None:
        if self._weights("down_proj").is_meta:
            raise ValueError(f"{self._title} is on the meta device; load its weights, without offloading them")

    def _find_encoding(self, dtype: torch.dtype) -> Encoding | None:
        if (found := encoding_with_codes(dtype)) is None or found.values_per_byte > 1:
            return found
        block_size = getattr(self.module, "block_size", None)
        if (name := _FP8_BLOCKS.get(tuple(block_size or ()))) is None:
            raise self._refusal(f"has FP8 weights with the block size {block_size}, not 128 x 128, 32 x 32 or 1 x 32")
        if not self.module.is_concatenated:
            raise self._refusal("has FP8 blocks in which gates and ups alternate")
        return ENCODINGS[name]

    def quantized(self, experts: slice, device: torch.device, encoding: Encoding) -> tuple[Stored, Stored]:
        """Both projections, with the gate rows first. Those that are quantized already are used as they are."""

        def read(name: str) -> torch.Tensor:
            return self.read(name, experts, device)

        def projection(name: str) -> Stored:
            if not self.encoding:
                return encoding.quantize(read(name))
            codes, scales = read(name), read(f"{name}_scale_inv")
            if self.encoding.name == _FP8_BLOCKS[()]:  # One scale a tensor, or one for the gates and one for the ups.
                scales = scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1)
            return codes, scales

        return projection(self._projections[0]), projection(self._projections[1])

    def require_trainable(self) -> None:
        if self.encoding or self.stands_in:
            raise ValueError(f"trainable is True, but {self._title} is quantized; load the model dequantized")
        if self.is_sharded:
            raise ValueError(
                f"trainable is True, but transformers has split {self._title}; load the whole model, and pass group"
            )

    def floating(self, experts: slice, device: torch.device) -> dict[str, torch.Tensor]:
        """Copies of both projections in their own dtype, as keywords."""
        copies = (
            self.read(name, experts, device).clone(memory_format=torch.contiguous_format) for name in self._projections
        )
        return dict(zip(("l1_weights", "l2_weights"), copies, strict=True))

    def layout(self) -> StoredLayout:
        kinds = {"blocks": "", "bias": "_bias"} if self.module.has_bias else {"blocks": ""}
        names = {
            f"{ours}_{kind}": theirs + suffix
            for ours, theirs in zip(("l1", "l2"), self._projections, strict=True)
            for kind, suffix in kinds.items()
        }
        return StoredLayout(names, self.module.is_concatenated, self.module.is_transposed)

    def biases(self, experts: slice, device: torch.device) -> dict[str, torch.Tensor]:
        """As keywords. They are copies, which do not keep the other ranks' alive."""
        names = zip(("l1_bias", "l2_bias"), self._projections, strict=True) if self.module.has_bias else ()
        return {ours: self.read(f"{theirs}_bias", experts, device).clone() for ours, theirs in names}

    def parameter_names(self) -> list[str]:
        return [name + suffix for name in self._projections for suffix in ("", "_scale_inv", "_bias")]

    def read(self, name: str, experts: slice, device: torch.device) -> torch.Tensor:
        weights = self._weights(name)[experts].to(device)
        if name.startswith("gate_up") and not self.module.is_concatenated:
            return torch.cat([weights[:, 0::2], weights[:, 1::2]], 1)
        return weights

    def _weights(self, name: str) -> torch.Tensor:
        weights: torch.Tensor = getattr(self.module, name).detach()
        local = weights.to_local() if isinstance(weights, DTensor) else weights
        return local.mT if self.module.is_transposed and local.dim() == 3 else local

    def _find_activation(self) -> Activation:
        """By running the module's own gate, since models name and combine the options as they like."""

        def apply_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            joined = torch.cat([gate, up]) if self.module.is_concatenated else torch.stack([gate, up], 1).flatten()
            activated: torch.Tensor = self.module._apply_gate(joined[None])[0]
            return activated

        gate, up = activation_inputs()
        with torch.no_grad():
            try:
                if not self.module.has_gate and torch.allclose(self.module.act_fn(up), up.relu() ** 2):
                    return Activation("relu2")
                for activation in _fit_activations(apply_gate) if self.module.has_gate else ():
                    expected = reference.activate(torch.cat([gate, up]), **activation.keywords())
                    if torch.allclose(apply_gate(gate, up), expected, rtol=1e-5, atol=1e-9):
                        return activation
            except RuntimeError:  # An activation with weights of its own, on another device or in another dtype.
                pass
        raise self._refusal(f"has the activation {_activation_name(self.module)}")

    def _find_topk(self, parent: torch.nn.Module) -> int:
        for owner in (*parent.children(), parent, self.module.config):
            for name in _TOPK_NAMES[owner is self.module.config :]:  # A config's top_k is for sampling.
                if isinstance(topk := getattr(owner, name, None), int):
                    return topk
        raise ValueError(f"{self._title} does not say how many experts a token takes; pass num_topk")

    def _refusal(self, reason: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self._title} {reason}, and megamoe runs floating, MXFP4 or FP8 experts with GeGLU, a form of SwiGLU "
            "or a squared ReLU, and no further step; keep this model on another experts implementation"
        )


def activation_inputs() -> tuple[torch.Tensor, ...]:
    """Gates and ups of each sign and size, on which activations that differ at all do differ."""
    sizes = torch.logspace(-8, 14, 45, base=2, dtype=torch.float64, device="cpu")
    return torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).unbind(1)


def _fit_activations(apply_gate: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[Activation]:
    """The options that the gate would have, were it each kind of SwiGLU. No clamp acts on a gate of -1."""
    ups = torch.tensor([0, _WITHIN_ANY_CLAMP, _BEYOND_ANY_CLAMP], dtype=torch.float64, device="cpu")
    at_zero, within, beyond = apply_gate(torch.full_like(ups, -1), ups)
    slope = (within - at_zero) / _WITHIN_ANY_CLAMP  # -sigmoid(-alpha)
    fits = -torch.logit(-slope), at_zero / slope, (beyond - at_zero) / slope
    alpha, beta, limit = (float(f"{fit:.7g}") + 0.0 for fit in map(float, fits))
    clamp = limit if 0 < limit < _BEYOND_ANY_CLAMP / 2 else None
    return [Activation("swiglu", clamp, alpha, beta), Activation("swiglustep", clamp), Activation("geglu")]


def _activation_name(module: Any) -> str:
    names = [type(module.act_fn).__name__] if hasattr(module, "act_fn") else []
    if module.has_gate and module._apply_gate.__name__ != "_default_apply_gate":
        names.append(module._apply_gate.__qualname__)
    configured = getattr(module.config, "hidden_act", None)
    return " in ".join(names) + (f" (hidden_act={configured!r})" if configured else "")


def _has_packed_experts(block: torch.nn.Module) -> bool:
    return isinstance(getattr(block, "experts", None), Mxfp4GptOssExperts)


def _stand_in(name: str, packed: Any, config: Any) -> Any:
    """An empty module on the experts interface. The packed one keeps its weights in the layout of a Triton kernel."""
    if getattr(packed, "_is_hooked", False):
        raise ValueError(f"transformers has split the packed experts of {name}; load the whole model, and pass group")
    with torch.device("meta"):
        experts = GptOssExperts(config)
    experts.alpha, experts.limit = packed.alpha, packed.limit
    return experts


def find_experts(model: Any, topk: int | None) -> list[ExpertsModule]:
    if not hasattr(model, "set_experts_implementation"):
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers PreTrainedModel")
    found = [
        ExpertsModule(name, module, model.get_submodule(name.rpartition(".")[0]), topk)
        for name, module in model.named_modules()
        if hasattr(module, "is_concatenated") and hasattr(module, "_apply_gate")
    ]
    found += [
        ExpertsModule(f"{name}.experts", ExpertsView(block.experts), block, 1)
        for name, block in model.named_modules()
        if type(block) in (Llama4TextMoe, ConvertedMoe) and type(block.experts) is Llama4TextExperts
    ]
    found += [
        ExpertsModule(f"{name}.experts", _stand_in(name, block.experts, model.config), block, topk)
        for name, block in model.named_modules()
        if _has_packed_experts(block)
    ]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__}, which has no module on transformers' experts interface; "
            "pass a mixture-of-experts model that takes experts_implementation"
        )
    return found
