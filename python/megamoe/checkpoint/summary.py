"""What a model's configs say of its experts, with no tensor read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from megamoe._call.activation import Activation
from megamoe._runtime.checks import check_features
from megamoe.checkpoint.activations import activation_of
from megamoe.checkpoint.config import HIDDEN, INTERMEDIATE, NUM_EXPERTS, TOPK, Config
from megamoe.checkpoint.folder import CheckpointError, Folder
from megamoe.checkpoint.quantization import FLOATING, Module, Quantization
from megamoe.checkpoint.schemes import Scheme
from megamoe.formats.packed import layer_shapes

T = TypeVar("T")


class Expert(NamedTuple):
    """None stands for what could not be read."""

    scheme: Scheme | None
    activation: Activation | None
    hidden: int
    intermediate: int

    def packed_bytes(self, count: int, is_bf16: bool) -> int:
        assert self.scheme and self.activation
        shapes = layer_shapes(count, self.hidden, self.intermediate, self.activation.is_gated)
        return sum(shape.packed_bytes(self.scheme.packing(shape.k, is_bf16)) for shape in shapes)


class LayerKind(NamedTuple):
    routed: Expert
    num_experts: int
    topk: int
    shared: Expert | None
    can_fuse_shared: bool


@dataclass
class Summary:
    config: Config
    kinds: dict[LayerKind, list[int]] = field(default_factory=lambda: defaultdict(list))  # with their layers
    refusals: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> str:
        """Of the weights that are not quantized."""
        return str(self.config.values.get("dtype") or self.config.values.get("torch_dtype") or "bfloat16")

    @property
    def is_exact(self) -> bool:
        schemes = [each.scheme for kind in self.kinds for each in (kind.routed, kind.shared) if each]
        return not self.refusals and (self.dtype == "bfloat16" or FLOATING not in schemes)

    def attempt(self, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except ValueError as error:
            if str(error) not in self.refusals:
                self.refusals.append(str(error))
        return None


def summarize(folder: Folder) -> Summary:
    config = Config(folder)
    if not config.file.is_file():
        raise CheckpointError(f"{folder.path} has no config.json; name the folder that has the model's configs")
    summary, quantization = Summary(config), Quantization(config)
    summary.attempt(config.check_family)
    for layer in [0] if (layers := config.moe_layers()) is None else layers:
        summary.kinds[_kind_of(layer, summary, quantization)].append(layer)
    if not summary.kinds:
        raise CheckpointError(f"{config.file} gives no layer any experts; name a mixture-of-experts model")
    return summary


def _kind_of(layer: int, summary: Summary, quantization: Quantization) -> LayerKind:
    config, family = summary.config, summary.config.family

    def size(keys: tuple[str, ...]) -> int:
        if (number := config.number(keys, layer)) is None:
            raise CheckpointError(f"{config.file} has none of {', '.join(keys)}; name a mixture-of-experts model")
        return number

    def expert(owner: str, hidden: int, intermediate: int, is_shared: bool) -> Expert:
        module = Module(f"{family.layer.format(layer)}.{owner}.{family.down}", is_shared)
        scheme = summary.attempt(lambda: quantization.declared(module).schemes[0])
        summary.attempt(lambda: check_features(f"H in {config.file}", hidden))
        summary.attempt(lambda: check_features(f"I in {config.file}", intermediate))
        return Expert(
            scheme, summary.attempt(lambda: activation_of(config, layer, family, is_shared)), hidden, intermediate
        )

    num_experts, routed = size(NUM_EXPERTS), expert("experts.0", size(HIDDEN), size(INTERMEDIATE), False)
    width = config.shared_intermediate(layer)
    shared = expert(family.shared, size(HIDDEN[-1:]), width, True) if width else None
    is_alike = shared is not None and (shared.activation, shared.hidden) == (routed.activation, routed.hidden)
    return LayerKind(routed, num_experts, size(TOPK), shared, is_alike and not config.weighs_shared_expert())
