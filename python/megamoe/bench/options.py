"""The harness's flags, and the defaults that suit this machine."""

import argparse
import errno
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from megamoe import _native
from megamoe._call.activation import ACTIVATIONS, WITH_CLAMP, Activation
from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import require_supported, why_unsupported
from megamoe._runtime.processes import pick_ranks, ranks_here, under_torchrun
from megamoe.bench.models import MODELS, STORAGE, VARIANTS, Model, Storage, Variant, model_name
from megamoe.formats.table import ENCODINGS
from megamoe.transports import nvshmem
from megamoe.transports.config import TRANSPORTS, BufferConfig, check_timeout

_DEPLOYED_RANKS = 8
_CPU_MODEL = Model(hidden=512, intermediate_hidden=256, num_experts=32, num_topk=2)


@dataclass(frozen=True)
class Options:
    device: str
    num_gpus: int
    num_processes: int
    num_experts: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    num_max_tokens_per_rank: int
    num_tokens: int
    num_max_removed_tokens: int
    masked_ratio: float
    activation: str
    activation_clamp: float
    activation_alpha: float
    activation_beta: float
    biases: bool
    weights: str
    shared_expert: str
    fast_math: bool
    num_correctness_tests: int
    seed: int
    timeout_s: float
    transport: str
    ranks_per_node: int | None
    dump_profile_traces: str | None
    ncu_profile_only: bool
    local_rank_idx: int | None
    under_torchrun: bool
    json: str | None
    notes: tuple[str, ...]  # what was picked for the user, and why

    @property
    def variant(self) -> Variant:
        return Variant(*(getattr(self, name) for name in Variant._fields))

    @property
    def storage(self) -> Storage:
        return Storage(self.weights, None if self.shared_expert == "none" else self.shared_expert)

    @property
    def shares_device(self) -> bool:
        return ranks_here(self.num_processes) > (self.num_gpus if self.device == "cuda" else 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], help="default: the GPUs if megamoe can use them, else the CPU")
    add(
        "--model",
        type=model_name,
        choices=list(MODELS),
        help="take the shape, activation, weights and shared expert from a model; other flags override it",
    )
    add("--num-processes", type=int, help="ranks (default: one a GPU, or 2 on the CPU)")
    add("--num-experts", type=int, help="on all ranks together")
    add("--num-topk", type=int, help="experts a token")
    add("--hidden", type=int, help="H, a multiple of 64")
    add("--intermediate-hidden", type=int, help="I, a multiple of 64")
    add("--num-max-tokens-per-rank", type=int, help="the buffer's capacity")
    add("--num-tokens", type=int, default=0, help="on each rank; 0 is the capacity less the removed tokens")
    add("--num-max-removed-tokens", type=int, default=0, help="with --num-tokens 0, each rank drops 0 to this many")
    add("--masked-ratio", type=float, default=0.0, help="the share of slots set to -1")
    add("--activation", choices=ACTIVATIONS, help="default: the model's, or swiglu")
    add("--activation-clamp", type=float, help="default: the model's, or 10; inf for none")
    add("--activation-alpha", type=float, help="default: the model's, or 1")
    add("--activation-beta", type=float, help="default: the model's, or 0")
    add("--biases", type=int, choices=[0, 1], help="on both GEMMs (default: as the model has them, or 0)")
    add("--weights", choices=list(ENCODINGS), help="of the routed experts (default: the model's, or mxfp4)")
    add("--shared-expert", choices=["none", *ENCODINGS], help="its weights (default: the model's, or none)")
    add("--fast-math", type=int, choices=[0, 1], default=1, help="approximate exp and division (default: 1)")
    add("--num-correctness-tests", type=int, default=2, help="rounds of new inputs and weights to check (default: 2)")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--timeout-s", type=float, default=120.0, help="the limit on each wait for a peer (default: 120)")
    add("--transport", choices=TRANSPORTS, default="auto", help="how ranks reach each other (default: auto)")
    add("--ranks-per-node", type=int, help="treats each so many ranks as a node (default: the real nodes)")
    add("--dump-profile-traces", metavar="FOLDER", help="write a Chrome trace for each rank there")
    add("--ncu-profile-only", action="store_true", help="make one fused call and exit")
    add("--local-rank-idx", type=int, metavar="I", help="run rank I alone here; start the others separately")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the results as JSON, by default to standard output")


def resolve(arguments: argparse.Namespace) -> Options:
    """Fills in the defaults. Raises ValueError on bad flags, before any rank starts."""
    notes: list[str] = []
    device = _pick_device(arguments.device, notes)
    num_gpus = torch.cuda.device_count() if device == "cuda" else 0
    ranks = pick_ranks(arguments.num_processes, num_gpus, notes)
    if under_torchrun() and arguments.local_rank_idx is not None:
        raise ValueError(f"--local-rank-idx is {arguments.local_rank_idx} but torchrun sets the rank; leave it out")
    model = _pick_model(arguments, device, ranks, notes)
    capacity = arguments.num_max_tokens_per_rank
    if capacity is None:
        # The unfused path's scratch grows with the square of the ranks that share a GPU.
        crowded = ranks_here(ranks) > 2 * num_gpus
        capacity = (
            arguments.num_tokens if arguments.num_tokens > 0 else 128 if device == "cpu" else 1024 if crowded else 8192
        )

    given = {name: value for name, value in vars(arguments).items() if name in Options.__dataclass_fields__}
    picked = {"device": device, "num_processes": ranks, "num_max_tokens_per_rank": capacity, **model._asdict()}
    storage = STORAGE.get(arguments.model, Storage())
    picked["weights"] = arguments.weights or storage.routed
    picked["shared_expert"] = arguments.shared_expert or storage.shared or "none"
    options = Options(
        **given | picked | _pick_variant(arguments)._asdict(),
        num_gpus=num_gpus,
        under_torchrun=under_torchrun(),
        notes=tuple(notes),
    )
    _check(options)
    return options


def _pick_device(wanted: str | None, notes: list[str]) -> str:
    if wanted is not None:
        require_supported("--device", torch.device(wanted))
        return wanted
    reason = why_unsupported(torch.device("cuda"))
    if reason is None:
        return "cuda"
    notes.append(f"the CPU back end, because {reason.partition(';')[0]}")
    return "cpu"


def _pick_model(arguments: argparse.Namespace, device: str, ranks: int, notes: list[str]) -> Model:
    given = {name: getattr(arguments, name) for name in Model._fields if getattr(arguments, name) is not None}
    if arguments.model is not None:
        return MODELS[arguments.model]._replace(**given)
    model = MODELS["v4-pro"] if device == "cuda" else _CPU_MODEL
    per_rank = min(model.num_experts // _DEPLOYED_RANKS, _native.MAX_EXPERTS // ranks)
    if not given:
        notes.append(
            f"V4-Pro's shape, with the {per_rank} experts a rank that it has on 8 GPUs"
            if device == "cuda"
            else "a small shape"
        )
    return model._replace(num_experts=per_rank * ranks)._replace(**given)


def _pick_variant(arguments: argparse.Namespace) -> Variant:
    given = {name: getattr(arguments, name) for name in Variant._fields if getattr(arguments, name) is not None}
    variant = VARIANTS.get(arguments.model, Variant())
    # Flags that rule out the model's activation start from the plain one.
    wanted = given.get("activation", "swiglu" if "activation_clamp" in given else variant.activation)
    if wanted != variant.activation:
        variant = Variant(wanted, Variant().activation_clamp if wanted in WITH_CLAMP else None, biases=variant.biases)
    return variant._replace(activation_clamp=variant.activation_clamp or math.inf)._replace(**given)


def _check(options: Options) -> None:
    capacity = options.num_max_tokens_per_rank
    shape = (options.num_experts, capacity, options.num_topk, options.hidden, options.intermediate_hidden)
    config = BufferConfig(
        options.num_processes,
        *shape,
        x_sf_format="ue8m0",
        ring_rows=None,
        transport=options.transport,
        token_dtype=options.storage.token_type.dtype,
        ranks_per_node=options.ranks_per_node,
    )
    config.validate()
    Activation.of_keywords(options.variant._asdict()).check()
    check_timeout(options.timeout_s)
    if options.transport == "nvshmem" and not (config.spans_nodes and options.device == "cpu"):
        nvshmem.require_gpu("--transport", torch.device(options.device))
        if reason := nvshmem.why_no_relay() if config.spans_nodes else nvshmem.why_missing():
            raise ValueError(f"--transport is 'nvshmem' but {reason}")
    check_range("--num-topk", options.num_topk, 1, options.num_experts)
    check_range("--num-tokens", options.num_tokens, 0, capacity)
    check_range("--num-max-removed-tokens", options.num_max_removed_tokens, 0, _native.MAX_SLOTS)
    check_range("--num-correctness-tests", options.num_correctness_tests, 0, 10**9)
    check_range("--seed", options.seed, 0, 2**31 - 1)
    if not 0 <= options.masked_ratio <= 1:
        raise ValueError(f"--masked-ratio is {options.masked_ratio}; use a number from 0 to 1")
    if options.local_rank_idx is not None:
        check_range("--local-rank-idx", options.local_rank_idx, 0, options.num_processes - 1)
    if options.json is not None and options.json != "-":
        if options.ncu_profile_only:
            raise ValueError(f"--json is {options.json} but --ncu-profile-only measures nothing; leave one out")
        file = Path(options.json)
        if os.path.isdir(file) or not os.path.isdir(file.parent):
            raise ValueError(f"--json is {options.json}; name a file in a folder that exists")
        _check_writable("--json", file)
    if options.dump_profile_traces:
        folder = Path(options.dump_profile_traces)
        if os.path.isfile(folder):
            raise ValueError(f"--dump-profile-traces is {folder}, which is a file; name a folder")
        _check_writable("--dump-profile-traces", folder)


def _check_writable(flag: str, path: Path) -> None:
    """Now, and not after minutes of measuring. It leaves nothing behind."""
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if nearest == path and not path.is_dir():
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        else:
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"{flag} is {path}, which cannot be written ({error.strerror}); name another place") from error
