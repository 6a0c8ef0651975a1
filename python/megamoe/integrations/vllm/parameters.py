"""Packs the parameters that vLLM has created and loaded, within their own memory.

Packed codes are a little larger than stored ones, so new tensors could not reuse the memory of the old. In sleep
mode nothing returns that memory until the model has loaded, which would then hold its experts twice.
"""

from typing import Any, NamedTuple

import torch

import megamoe
from megamoe._runtime.checks import Packed, parts_of
from megamoe.formats.packed import WeightShape
from megamoe.formats.packing import Packing
from megamoe.formats.table import ENCODINGS
from megamoe.integrations.vllm.encodings import Stored

_DUMMY_SCALE = 2.0**-12  # vLLM would draw scales of either sign.


class Projection(NamedTuple):
    """One matrix of every local expert. It is told the module each time, since a reload replaces its parameters."""

    stored: Stored
    prefix: str  # of its parameters' names
    shape: WeightShape
    is_interleaved: bool = False

    @property
    def packing(self) -> Packing:
        return self.stored.packing(self.shape.k)

    def tensors(self, module: torch.nn.Module) -> tuple[Any, ...]:
        return tuple(getattr(module, self.prefix + name) for name in self.stored.parameters)

    def packed(self, module: torch.nn.Module) -> Packed:
        """The first two parameters hold them. Any third is small, and stays as it was loaded."""
        first, *others = self.tensors(module)
        packed: Packed = (first, others[0]) if others else first
        return packed

    def is_packed(self, module: torch.nn.Module) -> bool:
        """Weights that the kernel reads in place always are."""
        facts, first = self.packing.facts, self.tensors(module)[0]
        return bool(facts.is_in_place or first.shape == self.shape.packed_sizes(self.packing)[0])

    def has_packed(self, module: torch.nn.Module, parameter: torch.Tensor) -> bool:
        """Whether a stored value written to it would now be lost, or corrupt the packed ones."""
        is_own = any(parameter is each for each in self.tensors(module))
        return is_own and self.is_packed(module) and not self.packing.facts.is_in_place

    def prepare(self, module: torch.nn.Module, config: Any) -> None:
        """Once vLLM has created the parameters."""
        if self.is_packed(module):
            return
        if self.stored.integers and self.packing.group_size:  # vLLM would round a checkpoint's FP16 scales to BF16.
            self.tensors(module)[1].data = self.tensors(module)[1].data.float()
        layouts = self.shape.zeros(torch.device("meta"), self.packing)
        for parameter, layout in zip(self.tensors(module), parts_of(layouts), strict=False):
            if parameter.untyped_storage().nbytes() < layout.nbytes:
                parameter.untyped_storage().resize_(layout.nbytes)
            if parameter.dtype == torch.float32:
                parameter.dummy_weight_value = _DUMMY_SCALE
        if config.load_config.load_format == "sharded_state":  # It holds the parameters as a running engine had them.
            self._overwrite(module, self.shape.zeros(self.tensors(module)[0].device, self.packing))

    @torch.no_grad()
    def pack(self, module: torch.nn.Module, name: str) -> None:
        """After each load. Weights that came from another engine are packed already."""
        if self.is_packed(module):
            return
        encoding = ENCODINGS[self.stored.encoding.name]
        weights = encoding.with_expert_dimension(name, self.stored.read(self.tensors(module), self.shape))
        if self.is_interleaved:
            weights = _gates_first(weights[0]), _gates_first(weights[1])
        encoding.validate(name, weights)
        self._overwrite(module, megamoe.pack_weights(weights, gated=self.shape.gated, encoding=encoding.name))
        if self.is_interleaved and (bias := getattr(module, f"{self.prefix}bias", None)) is not None:
            bias.copy_(_gates_first(bias))

    def _overwrite(self, module: torch.nn.Module, packed: Packed) -> None:
        for parameter, part in zip(self.tensors(module), parts_of(packed), strict=False):
            storage = parameter.untyped_storage()
            # A direct reload writes the stored layout here again, so it needs all of the memory kept.
            fits = storage.nbytes() >= part.nbytes if hasattr(parameter, "_ckpt") else storage.nbytes() == part.nbytes
            if fits:
                parameter.data = part.new_empty(0).set_(storage, 0, part.shape, part.stride()).copy_(part)
            else:
                parameter.data = part


def _gates_first(rows: torch.Tensor) -> torch.Tensor:
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)
