"""Which scheme a checkpoint's configs declare for each module."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megamoe._native import BLOCK_ROWS, GROUP_K
from megamoe.checkpoint import schemes
from megamoe.checkpoint.config import Config, Entry, words_of
from megamoe.checkpoint.folder import CheckpointError, read_json
from megamoe.checkpoint.schemes import Scheme

FLOATING = schemes.Floating()
# Their tensors can mean nothing else, so they need no config.
_SELF_EVIDENT = (FLOATING, schemes.Mxfp4(), schemes.BlockedFp8())
_BLOCKS = ([BLOCK_ROWS, BLOCK_ROWS], [GROUP_K, GROUP_K], [1, GROUP_K])
_NVFP4_GROUP = 16
_MODEL_OPTIMIZER_ALGORITHMS: dict[str, Scheme] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), schemes.Nvfp4(factor_divides=False)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), schemes.Mxfp4()),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), schemes.RowFp8()),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), schemes.BlockedFp8()),
    "MXFP8": schemes.BlockedFp8((1, GROUP_K)),
}
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
# A key with one of these words says that the weights are not simply their codes times their scales.
_OF_A_TRANSFORM = words_of(
    "rotation rotate rotated hadamard transform transforms smooth pre sparsity sparse outlier outliers adapter lora "
    "codebook offset permute permutation swizzle swizzled shuffle shuffled interleave interleaved transpose transposed "
    "marlin"
)


class Declared(NamedTuple):
    schemes: tuple[Scheme, ...]  # Any may be in the files. The first is what the configs state.
    source: str  # for messages


class Module(NamedTuple):
    name: str  # of a projection, as in model.layers.3.mlp.experts.0.down_proj
    is_shared: bool = False
    is_stacked: bool = False
    predicts: bool = False  # Writers often leave such a layer as they found it, and do not say so.


class _Names:
    """Entries that stand for a module and all within it. Each is some whole parts of a name, or has a * in it."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = {entry.strip("."): entry for entry in entries}
        self._wild = [entry for entry in self._entries if "*" in entry]

    def find(self, name: str) -> str | None:
        parts = name.split(".")
        spans = [".".join(parts[at : at + n]) for n in range(len(parts), 0, -1) for at in range(len(parts) - n + 1)]
        found = [span for span in spans if span in self._entries]
        found = found or [entry for entry in self._wild if fnmatch.filter(spans, entry)]
        return self._entries[found[0]] if found else None


class _Section:
    """One object of a config."""

    def __init__(self, file: Path, values: Mapping[str, Any]) -> None:
        self.file, self.values = file, values
        self._names: dict[tuple[str, ...], _Names] = {}

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise CheckpointError(f"{self.file} has {Entry(key, value)}, where a {kind.__name__} belongs; correct it")
        return value

    def texts(self, key: str) -> list[str]:
        if not all(isinstance(each, str) for each in self.get(key, list, [])):
            raise CheckpointError(f"{self.file} has {Entry(key, self.values[key])}, where names belong; correct it")
        return list(self.get(key, list, []))

    def section(self, key: str) -> "_Section":
        return _Section(self.file, self.get(key, dict, {}))

    def excludes(self, module: str, keys: tuple[str, ...] = _EXCLUSIONS) -> bool:
        if keys not in self._names:
            self._names[keys] = _Names(entry for key in keys for entry in self.texts(key))
        return self._names[keys].find(module) is not None

    def key_for(self, module: str) -> str | None:
        if () not in self._names:
            self._names[()] = _Names(self.values)
        return self._names[()].find(module)

    def matches(self, pattern: str, module: str) -> bool:
        try:
            return re.match(pattern, module) is not None
        except re.error as error:
            raise CheckpointError(f"{self.file} has the pattern {pattern!r} ({error}); correct it") from None

    def choice(self, key: str, known: Iterable[Any], default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if value not in (choices := list(known)):
            raise self.refusal(key, f"it reads {' and '.join(repr(each) for each in choices)}")
        return value

    def group_size(self) -> int | None:
        size: int = self.get("group_size", int, 0)
        if size != -1 and (size <= 0 or size % GROUP_K):
            raise self.refusal("group_size", f"it reads multiples of {GROUP_K}")
        return None if size == -1 else size

    def refuse_transforms(self) -> None:
        for key, value in self.values.items():
            is_dense = isinstance(value, dict) and value.get("format") == "dense"
            if value and not is_dense and words_of(key) & _OF_A_TRANSFORM:
                raise self.refusal(key, "it would change the experts' arithmetic")

    def refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file} has {Entry(key, self.values.get(key))}, which megamoe cannot read: {reason}; "
            "use a checkpoint that is quantized in another way"
        )


class Quantization:
    def __init__(self, config: Config) -> None:
        self._config, self._own = config, _Section(config.file, config.quantization)
        # Model Optimizer writes a file of its own, or the same into config.json, or both.
        found = [self._own] if {"quant_algo", "quantized_layers"} & set(config.quantization) else []
        if "quantization" in config.quantization:
            found.append(self._own.section("quantization"))
        if (file := config.file.with_name("hf_quant_config.json")).is_file():
            whole = _Section(file, read_json(file))
            found.append(whole.section("quantization") if "quantization" in whole.values else whole)
        self._optimizer = [(each, each.section("quantized_layers")) for each in found]

    def declared(self, module: Module) -> Declared:
        self._own.refuse_transforms()
        if not self._optimizer and not self._own.values:
            return Declared(_SELF_EVIDENT, f"{self._config.file}, which names no quantization,")
        readers: dict[str, Callable[[Module], tuple[Scheme, ...]]] = {
            "fp8": self._fp8,
            "mxfp8": self._microscaled,
            "mxfp4": self._microscaled,
            "compressed-tensors": self._compressed_tensors,
            "awq": self._awq,
            "gptq": self._gptq,
        }
        found: tuple[Scheme, ...]
        if (optimized := self._model_optimizer(module)) is not None:
            found = (optimized,)
        elif self._optimizer and self._own.values.get("quant_method") != "fp8":
            found = (FLOATING,)
        else:  # Model Optimizer leaves the other modules of an FP8 model as they were.
            found = readers[self._own.choice("quant_method", readers)](module)
        source = self._optimizer[-1][0].file if self._optimizer else self._config.file
        return Declared(found + _SELF_EVIDENT * module.predicts, str(source))

    def _model_optimizer(self, module: Module) -> Scheme | None:
        found = {section.file: _optimized(section, layers, module.name) for section, layers in self._optimizer}
        if len(set(found.values())) > 1:
            said = " but ".join(f"{scheme or FLOATING} by {file}" for file, scheme in found.items())
            raise CheckpointError(f"{module.name} is {said}; download both from the same revision")
        return next(iter(found.values()), None)

    def _fp8(self, module: Module) -> tuple[Scheme, ...]:
        own = self._own
        if own.excludes(module.name, _EXCLUSIONS[:2]):  # The other keys there are Model Optimizer's.
            return (FLOATING,)
        own.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        fp8: Scheme = schemes.RowFp8()
        if own.values.get("weight_block_size") is not None:
            fp8 = schemes.BlockedFp8(tuple(own.choice("weight_block_size", _BLOCKS)))
        if module.is_shared:
            return (fp8,)
        for section in (_Section(own.file, self._config.values), own):
            for key in ("expert_dtype", "store_dtype"):
                if section.values.get(key) is not None:
                    return (fp8,) if section.choice(key, ("fp8", "fp4", "mxfp4")) == "fp8" else (schemes.Mxfp4(),)
        return (fp8, schemes.Mxfp4()) if self._config.family.may_have_fp4_experts else (fp8,)

    def _microscaled(self, module: Module) -> tuple[Scheme, ...]:
        if self._own.excludes(module.name):
            return (FLOATING,)
        return (_MODEL_OPTIMIZER_ALGORITHMS[self._own.values["quant_method"].upper()],)

    def _compressed_tensors(self, module: Module) -> tuple[Scheme, ...]:
        own, groups = self._own, self._own.section("config_groups")

        def rank_of(entry: str) -> int | None:
            """A name counts before a pattern, and that before a class."""
            if entry.startswith("re:"):
                return 1 if own.matches(entry[3:], module.name) else None
            return {module.name: 0, "Linear": 2}.get(entry)

        if any(rank_of(entry) is not None for entry in own.texts("ignore")):
            return (FLOATING,)
        targets = [(entry, name) for name in groups.values for entry in groups.section(name).texts("targets")]
        matched = sorted((rank, entry, name) for entry, name in targets if (rank := rank_of(entry)) is not None)
        group = groups.section(matched[0][2] if matched else "")
        if not group.section("weights").values:
            return (FLOATING,)
        own.choice("quantization_status", ["compressed"], "compressed")
        return _if_linear(_compressed(group.section("weights")), module)

    def _awq(self, module: Module) -> tuple[Scheme, ...]:
        own = self._own
        if own.excludes(module.name):
            return (FLOATING,)
        own.choice("bits", [4])
        for key in ("version", "format"):
            own.choice(key, ("gemm", "GEMM"), "gemm")
        return _if_linear(schemes.Awq(own.group_size(), not own.get("zero_point", bool, True)), module)

    def _gptq(self, module: Module) -> tuple[Scheme, ...]:
        own, rules = self._own, self._own.section("dynamic")
        if own.excludes(module.name):
            return (FLOATING,)
        for rule in rules.values:  # The first that matches excludes the module, or overrides its settings.
            if own.matches(rule.removeprefix("-:").removeprefix("+:"), module.name):
                if rule.startswith("-:"):
                    return (FLOATING,)
                own = _Section(own.file, {**own.values, **rules.section(rule).values})
                break
        own.choice("bits", [4])
        if own.values.get("desc_act") and own.group_size() and not own.values.get("static_groups"):
            raise own.refusal("desc_act", "it reorders K")
        key = "checkpoint_format" if "checkpoint_format" in own.values else "format"
        offset = int(own.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq")
        return _if_linear(schemes.Gptq(own.group_size(), own.get("sym", bool, True), offset), module)


def _if_linear(scheme: Scheme, module: Module) -> tuple[Scheme, ...]:
    """These tools quantize linear modules, and pass over a stack of experts without listing it."""
    return (scheme, FLOATING) if module.is_stacked else (scheme,)


def _optimized(section: _Section, layers: _Section, module: str) -> Scheme | None:
    section.refuse_transforms()
    if section.excludes(module):
        return None
    if section.values.get("quant_algo") in ("MIXED_PRECISION", None):
        if (key := layers.key_for(module)) is None:
            return None
        section = layers.section(key)
        section.refuse_transforms()
    scheme = _MODEL_OPTIMIZER_ALGORITHMS[section.choice("quant_algo", _MODEL_OPTIMIZER_ALGORITHMS)]
    if isinstance(scheme, schemes.Nvfp4):
        section.choice("group_size", [_NVFP4_GROUP], _NVFP4_GROUP)
    return scheme


def _compressed(weights: _Section) -> Scheme:
    if weights.values.get("actorder") in ("group", "dynamic", True):
        raise weights.refusal("actorder", "it reorders K")
    if weights.choice("type", ("int", "float"), "int") == "int":
        weights.choice("num_bits", [4])
        by_row = weights.choice("strategy", ("group", "channel"), "group") == "channel"
        return schemes.CompressedInt4(None if by_row else weights.group_size(), weights.get("symmetric", bool, True))
    weights.choice("symmetric", [True], True)
    if weights.choice("num_bits", (4, 8)) == 4:
        is_nvfp4 = weights.choice("group_size", (_NVFP4_GROUP, GROUP_K)) == _NVFP4_GROUP
        return schemes.Nvfp4(factor_divides=True) if is_nvfp4 else schemes.Mxfp4()
    strategy = weights.choice("strategy", ("tensor", "channel", "block", "group"), "tensor")
    if strategy == "block":
        return schemes.BlockedFp8(tuple(weights.choice("block_structure", _BLOCKS)))
    return schemes.BlockedFp8((1, weights.choice("group_size", [GROUP_K]))) if strategy == "group" else schemes.RowFp8()
