"""Generates text with a trained model whose experts run on megamoe.

    python examples/granite_generate.py [--compare] [--encoding mxfp4]

The first run downloads the model (2.5 GB). Its experts are used as published, or rounded to MXFP4. --compare
also measures each layer's error and the perplexity, against the same weights in plain PyTorch, and exits with status 1
if they are far apart.
"""

import argparse
import copy
import math
import sys
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import megamoe
import torch
from granite import MODEL, TEXT
from megamoe import reference, testing
from megamoe.integrations.transformers import convert
from transformers import AutoModelForCausalLM, AutoTokenizer

# Against plain PyTorch with FP8 inputs to both products. What that rounding itself costs depends on the data: in some
# layers a single token has most of the output's norm.
LAYER_LIMIT = 2e-2
# Changes as small as a rounding move this model's perplexity by about 3%, through the experts that tokens choose.
PERPLEXITY_LIMIT = 0.1
BF16_PERPLEXITY_LIMIT = 0.005
BF16_TEXTS = 16, 256  # and tokens in each: among a few hundred, BF16's own roundings move the perplexity that much


class Comparison(NamedTuple):
    layer_errors: list[float]
    layer_errors_with_fp8: list[float]
    perplexity: float
    plain_perplexity: float

    def passed(self) -> bool:
        close = abs(self.perplexity / self.plain_perplexity - 1) <= PERPLEXITY_LIMIT
        return close and all(error <= LAYER_LIMIT for error in self.layer_errors_with_fp8)


def experts_of(model: Any) -> list[Any]:
    return [layer.block_sparse_moe.experts for layer in model.model.layers]


@torch.no_grad()
def with_rounded_experts(model: Any) -> Any:
    """A copy in plain PyTorch with the weights that `convert` would give. BF16 holds MXFP4 exactly."""
    plain = copy.deepcopy(model)
    plain.set_experts_implementation("eager")
    for experts in experts_of(plain):
        for weights in (experts.gate_up_proj, experts.down_proj):
            weights.copy_(reference.dequantize_mxfp4(*megamoe.quantize_mxfp4(weights)))
    return plain


def run_with_fp8(experts: Any, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    """The plain experts, with the input of each product rounded to FP8."""

    def product(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (reference.dequantize_fp8(*megamoe.quantize_fp8(rows)) @ weights.double().T).bfloat16()

    y = torch.zeros_like(x, dtype=torch.float64)
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        tokens, slots = torch.where(topk_idx == expert)
        activations = reference.swiglu(product(x[tokens], gate_up)) * topk_weights[tokens, slots, None]
        y.index_add_(0, tokens, product(activations, down).double())
    return y


@torch.no_grad()
def perplexity_of(model: Any, ids: torch.Tensor) -> float:
    return float(model(ids, labels=ids).loss.exp())


@torch.no_grad()
def compare_as_published(converted: Any, plain: Any, ids: torch.Tensor) -> bool:
    """Prints what BF16 experts give, and returns whether that is close."""
    calls: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
    hooks = [experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)) for experts in experts_of(plain)]
    theirs, ours = perplexity_of(plain, ids), perplexity_of(converted, ids)
    for hook in hooks:
        hook.remove()
    error = max(
        testing.relative_error(layer(*inputs), reference.moe(*inputs, stored.gate_up_proj, stored.down_proj))
        for layer, stored, inputs in zip(experts_of(converted), experts_of(plain), calls, strict=True)
    )
    print(f"\nThe largest relative error of a layer against float64: {error:.1e}")
    print(f"Perplexity of {ids.numel()} tokens: {ours:.3f} with megamoe, {theirs:.3f} with transformers' own experts")
    return error <= testing.BF16_REFERENCE_LIMIT and abs(ours / theirs - 1) <= BF16_PERPLEXITY_LIMIT


@torch.no_grad()
def compare(converted: Any, plain: Any, ids: torch.Tensor) -> Comparison:
    """Each converted layer gets the plain model's inputs, so that errors do not add up from layer to layer."""
    calls: list[tuple[tuple[torch.Tensor, ...], torch.Tensor]] = []
    hooks = [experts.register_forward_hook(lambda _, x, y: calls.append((x, y))) for experts in experts_of(plain)]
    plain_perplexity = perplexity_of(plain, ids)
    for hook in hooks:
        hook.remove()
    errors, errors_with_fp8 = [], []
    for ours, theirs, (inputs, output) in zip(experts_of(converted), experts_of(plain), calls, strict=True):
        y = ours(*inputs)
        errors.append(testing.relative_error(y, output))
        errors_with_fp8.append(testing.relative_error(y, run_with_fp8(theirs, *inputs)))
    return Comparison(errors, errors_with_fp8, perplexity_of(converted, ids), plain_perplexity)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a Granite MoE: its name on the hub, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue? Answer in one sentence.")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--encoding", choices=["mxfp4", "bf16"], default="bf16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(options.device)
    if options.compare:
        ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(options.device)
        plain = copy.deepcopy(model) if options.encoding == "bf16" else with_rounded_experts(model)
        unrounded_perplexity = perplexity_of(model, ids)
    conversion = convert(model, encoding=options.encoding)

    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(options.device)
    output = model.generate(**prompt, max_new_tokens=options.max_new_tokens, do_sample=False)
    conversion.check()
    print(
        tokenizer.decode(
            output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True, clean_up_tokenization_spaces=False
        ),
        flush=True,
    )
    if not options.compare:
        return 0
    if options.encoding == "bf16":
        manual = "\n".join(topics[name][:2000] for name in sorted(topics))  # Python's, which is always at hand
        ids = tokenizer(manual, return_tensors="pt").input_ids[0, : math.prod(BF16_TEXTS)].view(BF16_TEXTS)
        return 0 if compare_as_published(model, plain, ids.to(options.device)) else 1

    result = compare(model, plain, ids)
    print(f"\nRelative error against plain PyTorch, and against it with FP8 inputs (limit {LAYER_LIMIT}):")
    for layer, errors in enumerate(zip(result.layer_errors, result.layer_errors_with_fp8, strict=True)):
        print(f"layer {layer:2}: {errors[0]:.4f} {errors[1]:.4f}")
    print(
        f"Perplexity of {ids.numel()} tokens: {result.perplexity:.2f} with megamoe, {result.plain_perplexity:.2f} with "
        f"the same weights in plain PyTorch, {unrounded_perplexity:.2f} before rounding them to MXFP4"
    )
    return 0 if result.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
