"""The tensors that a layer holds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from megamoe._call.layer_weights import as_multiplied
from megamoe._layer.averaging import Averaging
from megamoe._runtime.checks import Packed
from megamoe.buffer import SymmBuffer

PACKED = ("l1", "l2", "shared_l1", "shared_l2")
SHARDED = ("l1_blocks", "l1_row_scales", "l2_blocks", "l2_row_scales", "l1_bias", "l2_bias")  # differ between ranks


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

    def __init__(self, buffer: SymmBuffer, trainable: bool) -> None:
        super().__init__()
        self.buffer, self.trainable = buffer, trainable
        self.averaging: Averaging | None = None
        self._first_slot = buffer.rank * buffer.num_local_experts

    def _register_packed(self, name: str, packed: Packed | None) -> None:
        blocks = row_scales = None
        if isinstance(packed, torch.Tensor):
            blocks = packed.detach().view(-1, *packed.shape[-2:])
        elif packed is not None:
            blocks, row_scales = packed[0].detach(), packed[1].detach()
        self._register_weights(f"{name}_blocks", blocks)
        self.register_buffer(f"{name}_row_scales", row_scales)

    def _register_weights(self, name: str, weights: torch.Tensor | None) -> None:
        if self.trainable:
            self.register_parameter(name, None if weights is None else torch.nn.Parameter(weights))
        else:
            self.register_buffer(name, weights)

    def own_parameters(self) -> list[torch.nn.Parameter]:
        """Those of which the buffer's other ranks hold other parts."""
        found = map(self._parameters.get, SHARDED if self.buffer.num_ranks > 1 else ())
        return [each for each in found if each is not None]

    def shares_ranks_with(self, ranks: Iterable[int]) -> bool:
        """Whether a tool that takes these ranks for replicas would mix their experts."""
        group = self.buffer.group
        return group is not None and len(set(ranks).intersection(dist.get_process_group_ranks(group))) > 1

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        mesh = getattr(param, "device_mesh", None)
        if name in SHARDED and mesh is not None and self.shares_ranks_with(mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"{name} is being sharded over ranks that hold different experts, which would mix them; "
                "pass ignored_params=megamoe.training.prepare_data_parallel(model) to every fully_shard"
            )
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 replaces a parameter behind a module's back, unless the module defines this."""
        super().__setattr__(name, value)

    def follow_parameters(self) -> None:
        """After anything that may have replaced them."""
        if self.averaging:
            self.averaging.watch(self.own_parameters())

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
        """Keeps `model.half()` and the like from rounding any but parameters, by showing the others as integers."""

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            return (
                convert(tensor.view(torch.int32)).view(tensor.dtype) if tensor.is_floating_point() else convert(tensor)
            )

        slots, statistics = self.slots, self.recv_stats
        super()._apply(convert if self.trainable else keeping_dtype, recurse)
        self.follow_parameters()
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
    return as_multiplied(blocks) if row_scales is None else (blocks, row_scales)
