"""What `megamoe inspect` says of a model."""

import shlex
from itertools import groupby
from typing import Any

from megamoe._native import GROUP_K
from megamoe.checkpoint import schemes
from megamoe.checkpoint.families import Family
from megamoe.checkpoint.folder import Folder
from megamoe.checkpoint.summary import Expert, LayerKind, Summary, summarize
from megamoe.formats.table import DEFAULT_TOKENS, widest_tokens
from megamoe.inspection.options import Options
from megamoe.integrations.vllm import SWITCH
from megamoe.transports.config import BufferConfig

Facts = dict[str, Any]

_USUAL_RANKS = 8
_MARLIN_GROUPS, _MARLIN_HIDDEN_STEP = (None, 32, 64, 128), 128


def facts_of(options: Options) -> Facts:
    """The top level describes the routed experts that most layers have."""
    folder = Folder(options.path, options.revision)
    summary = summarize(folder)
    kinds = sorted(summary.kinds, key=lambda kind: -len(summary.kinds[kind]))
    ranks = options.ranks or max(n for n in range(1, _USUAL_RANKS + 1) if all(k.num_experts % n == 0 for k in kinds))
    for kind in kinds:
        if kind.num_experts % ranks:
            raise ValueError(f"--ranks is {ranks}; use a divisor of the {kind.num_experts} experts")
    memory = None if summary.refusals else summary.attempt(lambda: _memory(summary, ranks, options.tokens))
    described = [_describe(kind) | {"layers": summary.kinds[kind]} for kind in kinds]
    return {
        "model_type": summary.config.model_type,
        **_describe(kinds[0]),
        "layer_kinds": described,
        "exact": summary.is_exact,
        "dtype": summary.dtype,
        "refusals": summary.refusals,
        "ranks": ranks,
        "memory": memory,
        "command": None if summary.refusals else _command(summary, options, folder, ranks),
    }


def _describe(kind: LayerKind) -> Facts:
    def expert(each: Expert) -> Facts:
        return {
            "encoding": each.scheme and each.scheme.encoding.name,
            "stored_as": each.scheme and str(each.scheme),
            **(each.activation.keywords() if each.activation else {"activation": None}),
            "hidden": each.hidden,
            "intermediate": each.intermediate,
        }

    shared = kind.shared and expert(kind.shared) | {"fusable": kind.can_fuse_shared}
    return expert(kind.routed) | {"experts": kind.num_experts, "topk": kind.topk, "shared_expert": shared}


def _memory(summary: Summary, ranks: int, tokens: int) -> Facts:
    is_bf16, weights = summary.dtype == "bfloat16", [0, 0]
    buffers: dict[tuple[int, ...], int] = {}
    for kind, layers in summary.kinds.items():
        weights[0] += len(layers) * kind.routed.packed_bytes(kind.num_experts // ranks, is_bf16)
        weights[1] += len(layers) * kind.shared.packed_bytes(1, is_bf16) if kind.shared else 0
        fused = [kind.routed, *([kind.shared] if kind.shared and kind.can_fuse_shared else [])]
        sizes = ranks, kind.num_experts, tokens, kind.topk, kind.routed.hidden, kind.routed.intermediate
        config = BufferConfig(
            *sizes,
            next(iter(DEFAULT_TOKENS.scale_formats)),
            None,
            num_shared_experts=-(-fused[-1].intermediate // kind.routed.intermediate),
            token_dtype=widest_tokens(*(each.scheme.encoding.name for each in fused if each.scheme)).dtype,
        )
        config.validate()
        layout = config.layout()
        buffers[sizes] = max(buffers.get(sizes, 0), layout.symmetric_bytes + layout.scratch_bytes)
    return {
        "routed_bytes": weights[0],
        "shared_bytes": weights[1],
        "buffer_bytes": sum(buffers.values()),
        "tokens": tokens,
    }


def _is_served_in_vllm(routed: Expert, family: Family) -> bool:
    scheme = routed.scheme
    if isinstance(scheme, schemes.Int4):
        # vLLM gives AWQ and GPTQ another method, which the plug-in does not read, where Marlin lacks their sizes.
        suits_marlin = scheme.group_size in _MARLIN_GROUPS and routed.hidden % _MARLIN_HIDDEN_STEP == 0
        if isinstance(scheme, schemes.Gptq):
            return suits_marlin and scheme.is_symmetric
        return scheme.group_size is not None and (suits_marlin or isinstance(scheme, schemes.CompressedInt4))
    if family.interleaves_gates:
        return isinstance(scheme, schemes.Mxfp4)
    return scheme != schemes.BlockedFp8((GROUP_K, GROUP_K))


def _command(summary: Summary, options: Options, folder: Folder, ranks: int) -> str | None:
    if not all(_is_served_in_vllm(kind.routed, summary.config.family) for kind in summary.kinds):
        return None
    model = options.path if folder.hub_id else str(folder.path.absolute())
    words = ["vllm", "serve", model, *(["--revision", options.revision] if options.revision else [])]
    words += ["--data-parallel-size", str(ranks), "--enable-expert-parallel"]
    return f"{SWITCH}=1 {shlex.join(words + ['--dtype', 'bfloat16'] * (summary.dtype != 'bfloat16'))}"


def as_text(facts: Facts) -> str:
    lines = [("Model", ascii(facts["model_type"]))]
    for kind in facts["layer_kinds"]:
        lines.append(("Layers", f"{_ranges(kind['layers'])} ({len(kind['layers'])} with these experts)"))
        lines.append(("  routed", f"{kind['experts']} experts, {kind['topk']} a token, {_expert_text(kind)}"))
        if shared := kind["shared_expert"]:
            lines.append(("  shared", _expert_text(shared) + ("" if shared["fusable"] else "; runs outside the layer")))
    if facts["refusals"]:
        lines += [("Refused", reason) for reason in facts["refusals"]]
    else:
        rounded = f"once its {facts['dtype']!a} weights are rounded to BF16, with quantize='bf16'"
        lines.append(("Runs", "exactly as published" if facts["exact"] else rounded))
        memory = {name: f"{value / 2**30:.2f} GiB" for name, value in facts["memory"].items()}
        lines.append(
            (
                "Memory",
                f"on each of {facts['ranks']} ranks, {memory['routed_bytes']} of routed experts, "
                f"{memory['shared_bytes']} of shared ones, "
                f"and {memory['buffer_bytes']} of buffer for {facts['memory']['tokens']} tokens",
            )
        )
        elsewhere = "not in vLLM, in this form; load it with megamoe.checkpoint.Checkpoint (docs/own_engine.md)"
        lines.append(("Serve", facts["command"] or elsewhere))
    return "\n".join(f"{name:10}{text}" for name, text in lines)


def _expert_text(expert: Facts) -> str:
    neutral = {"activation_clamp": None, "activation_alpha": 1.0, "activation_beta": 0.0}
    options = [
        f" {key.removeprefix('activation_')}={expert[key]:g}"
        for key, usual in neutral.items()
        if expert.get(key, usual) != usual
    ]
    encoding = f"{expert['stored_as']} ({expert['encoding']!r})" if expert["encoding"] else "an unknown encoding"
    activation = (expert["activation"] or "an unknown activation") + "".join(options)
    return f"H = {expert['hidden']}, I = {expert['intermediate']}, {encoding}, {activation}"


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
