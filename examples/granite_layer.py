"""Runs one MoE layer of a trained model, on the hidden states and routing of real text.

    python examples/granite_layer.py

The first run downloads the model (2.5 GB) and saves the layer, quantized to MXFP4, to --layer-file (28 MB).
Later runs need that file alone, so it can be made on one machine and taken to another.
"""

import argparse
import os
import sys
from pathlib import Path

# Eight ranks on one GPU need a hardware queue each; CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import megamoe
import torch
from granite import MODEL, TEXT
from megamoe import testing
from safetensors.torch import load_file, save_file

LAYER = 12
LIMIT = 6e-2

Layer = dict[str, torch.Tensor]


@torch.no_grad()
def extract_layer() -> Layer:
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    experts = model.layers[LAYER].block_sparse_moe.experts
    seen: list[torch.Tensor] = []
    experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))

    x, topk_idx, topk_weights = seen
    layer = {"x": x, "topk_idx": topk_idx, "topk_weights": topk_weights.float()}
    layer["w1_codes"], layer["w1_scales"] = megamoe.quantize_mxfp4(experts.gate_up_proj)
    layer["w2_codes"], layer["w2_scales"] = megamoe.quantize_mxfp4(experts.down_proj)
    return layer


def run_layer(layer: Layer, num_ranks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits the tokens and experts between ranks. Returns all tokens' fused and unfused outputs."""

    def share(name: str, rank: int) -> torch.Tensor:
        return layer[name].tensor_split(num_ranks)[rank]

    arguments = []
    for rank in range(num_ranks):
        l1, l2 = megamoe.transform_weights_for_mega_moe(
            (share("w1_codes", rank), share("w1_scales", rank)), (share("w2_codes", rank), share("w2_scales", rank))
        )
        arguments.append((share("x", rank), share("topk_idx", rank), share("topk_weights", rank), l1, l2))

    experts, hidden, half_intermediate = layer["w2_codes"].shape
    capacity, topk = share("topk_idx", 0).shape
    with megamoe.LocalRanks(
        num_ranks, experts, capacity, topk, hidden, 2 * half_intermediate, layer["x"].device, timeout_s=60
    ) as ranks:
        fused = ranks.run(lambda buffer: megamoe.moe(*arguments[buffer.rank], buffer))
        unfused = ranks.run(lambda buffer: megamoe.unfused.moe(*arguments[buffer.rank], buffer))
    return torch.cat(fused), torch.cat(unfused)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer-file", type=Path, default=Path("granite_layer.safetensors"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    if not options.layer_file.exists():
        if not options.layer_file.parent.is_dir():
            parser.error(f"--layer-file is {options.layer_file}; name a file in a folder that exists")
        print(f"Taking layer {LAYER} of {MODEL} to {options.layer_file} ...", flush=True)
        save_file(extract_layer(), options.layer_file)
    layer = load_file(options.layer_file, device=options.device)
    w1, w2 = (layer["w1_codes"], layer["w1_scales"]), (layer["w2_codes"], layer["w2_scales"])
    expected = megamoe.reference.moe(layer["x"], layer["topk_idx"], layer["topk_weights"], w1, w2)
    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(f"{len(expected)} tokens, {len(w1[0])} experts, on {where}")

    outputs = {num_ranks: run_layer(layer, num_ranks) for num_ranks in (1, 2, 8)}
    passed = True
    for num_ranks, (fused, unfused) in outputs.items():
        against_unfused = testing.describe_mismatch(fused, unfused)
        against_one_rank = testing.describe_mismatch(fused, outputs[1][0])
        error = testing.relative_error(fused, expected)
        print(
            f"ranks: {num_ranks}, against unfused: {against_unfused or 'same bits'}, against one rank: "
            f"{against_one_rank or 'same bits'}, against float64: {error:.2e} (limit {LIMIT:.0e})"
        )
        passed &= not against_unfused and not against_one_rank and error <= LIMIT
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
