"""Runs one MoE block of a small transformers model."""

import torch
from writers import build

TOKENS = torch.randn(1, 40, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def with_random_routers(family, device, **options):
    model = build(family, **options)
    for name, tensor in model.state_dict().items():
        if ".gate." in name or ".router." in name or "e_score_correction_bias" in name:
            tensor.copy_(torch.randn(tensor.shape) / 16 if tensor.is_floating_point() else tensor)
    return model.to(device)


def run(block, x):
    y = block(x)
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)[0]
