"""How checkpoints name and shape their experts' tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch

from megamoe._runtime.checks import FLOATS
from megamoe.checkpoint.shards import CheckpointError, Shards
from megamoe.formats.encoding import Encoding
from megamoe.formats.table import DEFAULT_ENCODING, ENCODINGS, encoding_with_codes

_SEPARATE = re.compile(r"(?P<layer>.+)\.experts\.(?P<expert>\d+)\.(?P<part>.+)")
_SHARED = re.compile(r"(?P<layer>.+)\.shared_experts\.(?P<part>.+)")
_STACKED = re.compile(r"(?P<layer>.+)\.(?P<part>experts\.\D.*|(?<=block_sparse_moe\.)(?:in|out)put_linear\.weight)")

_GPT_OSS_ROW_BYTES = 16
# As safetensors names them.
_DTYPES = {
    "I8": torch.int8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
}


class Sizes(NamedTuple):
    num_experts: int
    hidden: int
    intermediate_hidden: int


class Projection(NamedTuple):
    name: str  # as replace_expert takes it
    values: str
    scales: str | None  # None for floating weights
    bias: str | None = None


@dataclass(frozen=True)
class Layout:
    projections: tuple[Projection, ...]  # The down projection is last.
    stacked: bool = False  # Whether a tensor has all experts, and not one.
    is_gpt_oss: bool = False  # Its codes come in rows of 16 bytes, and its gates and ups alternate.

    def parts(self) -> set[str]:
        return {part for each in self.projections for part in each[1:] if part}


def _layouts() -> Iterable[Layout]:
    suffixes = [
        ("weight", "scale"),  # DeepSeek V4
        ("weight_packed", "weight_scale"),  # Kimi K3
        ("weight", "weight_scale"),
        ("weight", None),
        ("weight", "weight_scale_inv"),  # DeepSeek V3 and Qwen3
    ]
    stems = [("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")]
    for (values, scales), names in product(suffixes, stems):
        pairs = zip(("gate", "up", "down"), names, strict=True)
        projections = (Projection(ours, f"{name}.{values}", scales and f"{name}.{scales}") for ours, name in pairs)
        yield Layout(tuple(projections))

    gate_up, down = "experts.gate_up_proj", "experts.down_proj"
    for first, second in ((gate_up, down), ("input_linear.weight", "output_linear.weight")):
        yield Layout((Projection("gate_up", first, None), Projection("down", second, None)), stacked=True)
    stacks = ("gate_up", gate_up), ("down", down)
    projections = (Projection(ours, f"{name}_blocks", f"{name}_scales", f"{name}_bias") for ours, name in stacks)
    yield Layout(tuple(projections), stacked=True, is_gpt_oss=True)


_LAYOUTS = tuple(_layouts())


@dataclass
class StoredLayer:
    """One layer's routed experts or its shared one, as the names of the tensors show them."""

    name: str
    shards: Shards
    examples: dict[str, str]  # a tensor for each part of a name after the expert
    num_numbered: int  # experts, if the names number them
    is_shared: bool = False

    def layout(self) -> Layout:
        found = set(self.examples)
        nearest = min(_LAYOUTS, key=lambda layout: (len(found - layout.parts()), len(layout.parts() - found)))
        if unknown := sorted(found - nearest.parts()):
            raise CheckpointError(
                f"{self.shards.where(self.examples[unknown[0]])} is in no layout that megamoe knows; convert the "
                f"experts to MXFP4 as {self.name}.experts.E.w1.weight and .scale, with w3 and w2 alike"
            )
        return nearest

    def tensor(self, layout: Layout, expert: int, part: str) -> str:
        if self.is_shared:
            return f"{self.name}.shared_experts.{part}"
        return f"{self.name}.{part}" if layout.stacked else f"{self.name}.experts.{expert}.{part}"

    def read(self, expert: int, projection: Projection, part: str, device: torch.device) -> torch.Tensor:
        """One expert's values, scales or bias, with the gate rows first."""
        layout = self.layout()
        tensor = self.shards.read(self.tensor(layout, expert, part), expert if layout.stacked else None).to(device)
        if layout.is_gpt_oss and projection.name == "gate_up":
            tensor = torch.cat([tensor[0::2], tensor[1::2]])
        return tensor.flatten(1) if tensor.dim() > 2 else tensor

    def _down_projection(self, expert: int) -> str:
        """One expert's tells of the layer, so that a rank opens no file but its own."""
        layout = self.layout()
        # For an expert that the names lack, any will do: the caller then finds that it asked for too many.
        return self.tensor(layout, expert if expert in range(self.num_numbered) else 0, layout.projections[-1].values)

    def encoding(self, expert: int) -> Encoding | None:
        """None for floating weights."""
        if self.layout().projections[-1].scales is None:
            return None
        dtype, _ = self.shards.describe(self._down_projection(expert))
        return encoding_with_codes(_DTYPES.get(dtype)) or ENCODINGS[DEFAULT_ENCODING]  # `check` then names the dtype.

    def rounded_to(self) -> Encoding:
        """What `quantize=True` makes of floating weights."""
        return ENCODINGS["block_fp8" if self.is_shared else "mxfp4"]

    def sizes(self, expert: int) -> Sizes:
        layout, tensor = self.layout(), self._down_projection(expert)
        _, shape = self.shards.describe(tensor)
        if layout.is_gpt_oss:
            shape = [*shape[:2], shape[2] * shape[3]] if len(shape) == 4 else []
        if len(shape) != 2 + layout.stacked:
            raise CheckpointError(
                f"{self.shards.where(tensor)} has shape {self.shards.describe(tensor)[1]}, which no down projection "
                "has in this layout; check the download"
            )
        values_per_byte = encoding.values_per_byte if (encoding := self.encoding(expert)) else 1
        return Sizes(shape[0] if layout.stacked else self.num_numbered, shape[-2], shape[-1] * values_per_byte)

    def check(self, experts: Iterable[int], sizes: Sizes, encoding: Encoding | None) -> None:
        """That each tensor of these experts is there, with its dtype and shape. It reads only headers."""
        layout, (num_experts, hidden, intermediate) = self.layout(), sizes
        leading = [num_experts] if layout.stacked else []
        for expert, projection in product(experts, layout.projections):
            rows = {"down": hidden, "gate_up": 2 * intermediate}.get(projection.name, intermediate)
            k = intermediate if projection.name == "down" else hidden
            values = self.tensor(layout, expert, projection.values)
            if projection.scales is None or encoding is None:
                self._check_tensor(values, FLOATS, [*leading, rows, k])
            else:
                row_bytes, (scale_rows, groups) = k // encoding.values_per_byte, encoding.scale_shape(rows, k)
                row = [groups, _GPT_OSS_ROW_BYTES] if layout.is_gpt_oss else [row_bytes]
                self._check_tensor(values, encoding.code_dtypes, [*leading, rows, *row])
                scales = self.tensor(layout, expert, projection.scales)
                self._check_tensor(scales, encoding.scale_dtypes, [*leading, scale_rows, groups])
            if projection.bias is not None:
                self._check_tensor(self.tensor(layout, expert, projection.bias), FLOATS, [*leading, rows])

    def _check_tensor(self, tensor: str, accepted: tuple[torch.dtype, ...], wanted: list[int]) -> None:
        dtypes = [name for name, each in _DTYPES.items() if each in accepted]
        dtype, shape = self.shards.describe(tensor)
        if dtype not in dtypes or shape != wanted:
            raise CheckpointError(
                f"{self.shards.where(tensor)} is {dtype} {shape}, but the layer's other tensors call for "
                f"{' or '.join(dtypes)} {wanted}; check the download, or convert it to that"
            )


def find_shared_experts(shards: Shards) -> dict[str, StoredLayer]:
    """By the names of their layers."""
    found: dict[str, StoredLayer] = {}
    for match in filter(None, map(_SHARED.fullmatch, shards.files)):
        layer = found.setdefault(match["layer"], StoredLayer(match["layer"], shards, {}, 1, is_shared=True))
        layer.examples[match["part"]] = match[0]
    return found


def find_layers(shards: Shards) -> dict[str, StoredLayer]:
    """In the order of the numbers in their names."""
    matches = defaultdict(list)
    for tensor in shards.files:
        if match := _SEPARATE.fullmatch(tensor) or _STACKED.fullmatch(tensor):
            matches[match["layer"]].append(match)
    layers = {}
    for name in sorted(matches, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name)):
        examples = {match["part"]: match[0] for match in reversed(matches[name])}
        last = max(int(match.groupdict().get("expert", -1)) for match in matches[name])
        layers[name] = StoredLayer(name, shards, examples, last + 1)
    return layers
