"""A layer whose every tensor needs a gradient, and those gradients in float64."""

import megamoe
import torch
from layers import Layer, own_experts
from megamoe import testing
from megamoe.bench.models import Storage, Variant

LIMIT = 1.5e-2
OWN_EXPERTS = ("l1_weights", "l2_weights", "l1_bias", "l2_bias")


class Problem(Layer):
    def __init__(self, device, variant=None, shared=False, **sizes):
        variant = variant or Variant(activation_clamp=None)
        super().__init__(device, variant=variant, storage=Storage("bf16", "bf16" if shared else None), **sizes)
        self.tensors = {"l1_weights": self.l1, "l2_weights": self.l2}
        self.tensors |= {name: value for name, value in self.options.items() if torch.is_tensor(value)}
        self.activation = {name: value for name, value in self.options.items() if name.startswith("activation")}

    def batch(self, tokens, masked_ratio=0.1):
        """Keywords of `moe`, and `of_y`."""
        batch = self.inputs(tokens, masked_ratio)._asdict() | {"of_y": self.inputs(tokens).x}
        if self.storage.shared:
            batch["shared_gate"] = torch.rand(tokens, 1, device=self.device, generator=self.generator)
        return batch

    def leaves(self, batch, buffer, frozen=()):
        own = {name: each[own_experts(buffer)] if name in OWN_EXPERTS else each for name, each in self.tensors.items()}
        return {
            name: each.detach().clone().requires_grad_(each.is_floating_point() and name not in frozen)
            for name, each in (own | batch).items()
            if name != "of_y"
        }

    def gradients(self, batch, buffer, frozen=(), function=megamoe.moe):
        leaves = self.leaves(batch, buffer, frozen)
        y = function(**leaves, buffer=buffer, **self.activation)
        y.backward(batch["of_y"])
        return {"y": y.detach()} | {name: each.grad for name, each in leaves.items() if each.requires_grad}

    def in_float64(self, batch):
        leaves = {
            name: each.double().requires_grad_() if each.is_floating_point() else each
            for name, each in (self.tensors | batch).items()
            if name != "of_y"
        }
        y = plain_moe(**leaves, activation=self.activation)
        y.backward(batch["of_y"].double())
        return {"y": y.detach()} | {name: each.grad for name, each in leaves.items() if each.requires_grad}

    def assert_close(self, got, batches):
        """`got` has a result for each rank."""
        got, expected = joined(got), self.in_float64(joined(batches))
        errors = {name: testing.relative_error(got[name], expected[name]) for name in got}
        assert all(error <= LIMIT for error in errors.values()), errors


def joined(parts):
    """Each rank has its own tokens and experts, and a copy of the shared one."""
    return {
        name: sum(each[name].double() for each in parts)
        if name.startswith("shared_l")
        else torch.cat([each[name] for each in parts])
        for name in parts[0]
    }


def plain_moe(x, topk_idx, topk_weights, l1_weights, l2_weights, activation, **others):
    """Every expert on every token."""
    is_chosen = topk_idx[..., None] == torch.arange(len(l1_weights), device=x.device)
    factors = torch.where(is_chosen, topk_weights[..., None], 0).sum(1)

    def run(l1, l2, l1_bias=0, l2_bias=0):
        hidden = megamoe.reference.activate(torch.einsum("th,enh->ten", x, l1) + l1_bias, **activation)
        return torch.einsum("tei,ehi->teh", hidden.to(x.dtype), l2) + l2_bias

    y = (run(l1_weights, l2_weights, others.get("l1_bias", 0), others.get("l2_bias", 0)) * factors[..., None]).sum(1)
    if "shared_l1_weights" in others:
        y = y + run(others["shared_l1_weights"], others["shared_l2_weights"])[:, 0] * others.get("shared_gate", 1)
    return y
