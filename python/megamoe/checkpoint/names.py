"""Finds each layer's experts among the names of a checkpoint's tensors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# What checkpoints call each projection, and what `replace_expert` does.
_PROJECTIONS = {
    **dict.fromkeys(("gate_up_proj", "input_linear"), "gate_up"),
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
}
_PART = re.compile(rf"(?P<stem>{'|'.join(_PROJECTIONS)})(?:[._](?P<suffix>.+))?")
_NUMBERED = re.compile(r"(?P<owner>(?P<layer>.+)\.experts)\.(?P<expert>\d+)\.(?P<part>.+)")
_STACKED = re.compile(r"(?P<owner>(?P<layer>.+)\.experts)\.(?P<part>.+)")
_STACKED_IN_THE_LAYER = re.compile(  # Step's, and Granite's
    r"(?P<owner>(?P<layer>.+\.(?:moe(?=\.\w+_proj\.)|block_sparse_moe(?=\.\w+put_linear\.))))\.(?P<part>.+)"
)
_SHARED = re.compile(r"(?P<owner>(?P<layer>.+)\.(?:shared_experts?|share_expert|shared_mlp))\.(?P<part>.+)")
# A quantizer's record of the inputs, which we scale afresh for each token, and state of the router.
_WITHOUT_EFFECT = re.compile(
    r"(?:^|[._])(?:(?:in|out)put_(?:global_)?(?:scale|zero_point)|activation_scale|_?amax|e_score_correction_bias)$"
)
_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|mtp|blocks|h)\.(\d+)(?=\.|$)")
_DENSE = re.compile(r"\.(?:mlp|ffn|feed_forward|mixer|block_sparse_moe)\.(?:down_proj|w2)\.")


class Matrix(NamedTuple):
    stem: str
    endings: dict[str, str]  # By suffix: what follows the owner and any expert's number in a tensor's name.


@dataclass
class ExpertNames:
    """Of one layer's routed experts, or its shared one."""

    layer: str
    owner: str  # the module that holds them
    is_shared: bool
    matrices: dict[str, Matrix] = field(default_factory=dict)  # by projection
    examples: dict[str, str] = field(default_factory=dict)  # a whole name for each ending
    unknown: list[str] = field(default_factory=list)
    num_numbered: int = 0

    @property
    def is_stacked(self) -> bool:
        """Whether a tensor has all experts, and not one."""
        return not self.is_shared and self.num_numbered == 0

    @property
    def has_gate(self) -> bool:
        return "up" not in self.matrices or "gate" in self.matrices

    def tensor(self, expert: int, ending: str) -> str:
        return f"{self.owner}.{expert}.{ending}" if self.num_numbered else f"{self.owner}.{ending}"

    def module(self, expert: int, projection: str) -> str:
        return self.tensor(expert, self.matrices[projection].stem)

    def add(self, match: re.Match[str]) -> None:
        ending, expert = match["part"], match.groupdict().get("expert")
        if _WITHOUT_EFFECT.search(ending):
            return
        if not (part := _PART.fullmatch(ending)):
            self.unknown.append(match[0])
            return
        if not self.matrices:
            self.owner, self.num_numbered = match["owner"], int(expert is not None)
        matrix = self.matrices.setdefault(_PROJECTIONS[part["stem"]], Matrix(part["stem"], {}))
        is_alike = (match["owner"], part["stem"], expert is not None) == (
            self.owner,
            matrix.stem,
            self.num_numbered > 0,
        )
        if not is_alike or matrix.endings.setdefault(part["suffix"] or "weight", ending) != ending:
            self.unknown.append(match[0])
            return
        self.examples.setdefault(ending, match[0])
        self.num_numbered = max(self.num_numbered, int(expert or -1) + 1)


def find_experts(tensors: Iterable[str]) -> tuple[dict[str, ExpertNames], dict[str, ExpertNames]]:
    """The routed and the shared ones, by the names of their layers, in the order of the numbers in those."""
    routed: dict[str, ExpertNames] = {}
    shared: dict[str, ExpertNames] = {}
    for tensor in tensors:
        match = _NUMBERED.fullmatch(tensor) or _STACKED.fullmatch(tensor) or _STACKED_IN_THE_LAYER.fullmatch(tensor)
        found = routed if match else shared
        if match := match or _SHARED.fullmatch(tensor):
            if match["layer"] not in found:
                found[match["layer"]] = ExpertNames(match["layer"], match["owner"], found is shared)
            found[match["layer"]].add(match)
    # A lone tensor under some `experts` is no layer. Numbered ones in a form that we do not know are, to be refused.
    layers = [name for name, each in routed.items() if each.matrices or any(map(_NUMBERED.fullmatch, each.unknown))]
    layers.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    beside = {name: shared.get(name) or shared.get(name.rpartition(".")[0]) for name in layers}
    return {name: routed[name] for name in layers}, {name: each for name, each in beside.items() if each}


def layer_number(name: str, num_layers: int | None) -> int | None:
    """Those under `mtp`, which predict further tokens, count on from the last of the others."""
    if not (numbers := _LAYER_NUMBER.findall(name)):
        return None
    return int(numbers[-1]) + (num_layers or 0) * is_under_mtp(name)


def is_under_mtp(name: str) -> bool:
    return "mtp" in re.split(r"[._]", name)


def dense_layers(tensors: Iterable[str], like: str) -> set[int | None]:
    """The numbers of those that have a plain feed-forward block, in the part of the model that has the layer `like`."""
    start = re.split(r"\d", like)[0]
    return {layer_number(tensor, None) for tensor in tensors if tensor.startswith(start) and _DENSE.search(tensor)}
