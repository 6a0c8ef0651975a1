"""The tensors that a layer holds."""

from collections.abc import Callable
from typing import Any

import torch

from megamoe._runtime.checks import Packed
from megamoe.buffer import SymmBuffer

PACKED = ("l1", "l2", "shared_l1", "shared_l2")


class LayerTensors(torch.nn.Module):
    """The part of MegaMoE that loading and sharding see."""

    # The state. Users store these names and formats, so a change needs a migration.
    # Weights that the kernel reads in place stand under the name of the blocks, and have no row scales.
    l1_blocks: torch.Tensor
    l1_row_scales: torch.Tensor | None
    l2_blocks: torch.Tensor
    l2_row_scales: torch.Tensor | None
    l1_bias: torch.Tensor | None
    l2_bias: torch.Tensor | None
    shared_l1_blocks: torch.Tensor | None
    shared_l1_row_scales: torch.Tensor | None
    shared_l2_blocks: torch.Tensor | None
    shared_l2_row_scales: torch.Tensor | None
    slots: torch.Tensor  # int64: this rank's first slot, and the number of slots on all ranks
    placement: torch.Tensor | None

    recv_stats: torch.Tensor  # int32 [local experts]: rows received
    is_gated: bool

    def __init__(self, buffer: SymmBuffer) -> None:
        super().__init__()
        self.buffer = buffer
        self._first_slot = buffer.rank * buffer.num_local_experts

    def _register_packed(self, name: str, packed: Packed | None) -> None:
        blocks = row_scales = None
        if isinstance(packed, torch.Tensor):
            blocks = packed.detach().view(-1, *packed.shape[-2:])
        elif packed is not None:
            blocks, row_scales = packed[0].detach(), packed[1].detach()
        self.register_buffer(f"{name}_blocks", blocks)
        self.register_buffer(f"{name}_row_scales", row_scales)

    def own_slots(self) -> list[int]:
        """What `slots` holds in this rank's own state."""
        return [self._first_slot, self.buffer.num_experts]

    @property
    def l1_weights(self) -> Packed:
        return _joined(self.l1_blocks, self.l1_row_scales)

    @property
    def l2_weights(self) -> Packed:
        return _joined(self.l2_blocks, self.l2_row_scales)

    @property
    def shared_l1_weights(self) -> Packed | None:
        return None if self.shared_l1_blocks is None else _joined(self.shared_l1_blocks, self.shared_l1_row_scales)

    @property
    def shared_l2_weights(self) -> Packed | None:
        return None if self.shared_l2_blocks is None else _joined(self.shared_l2_blocks, self.shared_l2_row_scales)

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Keeps `model.half()` and the like from rounding the weights and biases, by showing them as integers."""

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            return (
                convert(tensor.view(torch.int32)).view(tensor.dtype) if tensor.is_floating_point() else convert(tensor)
            )

        slots, statistics = self.slots, self.recv_stats
        super()._apply(keeping_dtype, recurse)
        # `to_empty` leaves garbage, and filling in the experts by other means than a state would not replace it.
        with torch.inference_mode(False):
            if self.slots is not slots:
                values = self.own_slots() if slots.is_meta else slots.tolist()
                self.slots = torch.tensor(values, device=self.slots.device)
            if self.recv_stats is not statistics:
                counts = torch.zeros_like(statistics, device="cpu") if statistics.is_meta else statistics
                self.recv_stats = counts.to(self.recv_stats.device, copy=True)
        return self


def _joined(blocks: torch.Tensor, row_scales: torch.Tensor | None) -> Packed:
    return blocks if row_scales is None else (blocks, row_scales)
