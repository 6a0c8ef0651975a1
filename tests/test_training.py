"""MegaMoE with parameters, under PyTorch's tools for training."""

import copy
import warnings
from functools import partial

import megamoe
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradients import LIMIT, Problem
from layers import Layer, assert_same_bits, own_experts
from megamoe import testing, training
from megamoe.bench.models import Variant
from processes import exit_codes
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")
NAMES = {
    f"{name}_{kind}": f"{name}_{theirs}"
    for name in ("l1", "l2")
    for kind, theirs in (("blocks", "weights"), ("bias", "bias"))
}
NAMES |= {f"shared_{name}_blocks": f"shared_{name}_weights" for name in ("l1", "l2")}


def make_problem(device=CPU):
    return Problem(device, Variant(activation_clamp=None, biases=True), shared=True, hidden=128, intermediate=64)


def make_layer(problem, buffer, dtype=torch.bfloat16, **options):
    own = {name: each if "shared" in name else each[own_experts(buffer)] for name, each in problem.tensors.items()}
    tensors = {name: each.to(dtype, copy=True) for name, each in own.items()}
    return megamoe.MegaMoE(buffer, **tensors, **problem.activation, **{"trainable": True} | options)


class Block(nn.Module):
    def __init__(self, problem, buffer):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(problem.experts, problem.hidden, device="cpu") / 10)
        self.experts = make_layer(problem, buffer, torch.float32)

    def forward(self, x):
        rows = (x / 4).bfloat16()
        return x + self.experts(rows, *megamoe.route(rows, self.gate, 2))


def make_model(problem, buffer):
    torch.manual_seed(0)
    return nn.Sequential(Block(problem, buffer), Block(problem, buffer)).to(buffer.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_parameters_get_the_gradients_of_moe_and_accumulate(device, dtype):
    problem = make_problem(device)
    batch = problem.batch(20)
    inputs, gate = testing.Inputs(batch["x"], batch["topk_idx"], batch["topk_weights"]), batch["shared_gate"]
    with problem.buffer(20) as buffer:
        layer, expected = make_layer(problem, buffer, dtype), problem.gradients(batch, buffer)
        for _ in range(2):
            (y := layer(*inputs, shared_gate=gate)).backward(batch["of_y"])
        assert_same_bits(y.detach(), expected["y"])
        parameters = dict(layer.named_parameters())
        assert parameters.keys() == NAMES.keys() and {each.grad.dtype for each in parameters.values()} == {dtype}
        for ours, theirs in NAMES.items():
            assert torch.equal(parameters[ours].grad.bfloat16(), 2 * expected[theirs])

        torch.optim.AdamW(layer.parameters(), 0.01).step()
        assert not torch.equal(trained := layer(*inputs), make_layer(problem, buffer)(*inputs))
        resumed = make_layer(problem, buffer, dtype)
        resumed.load_state_dict(layer.state_dict())
        assert torch.equal(resumed(*inputs), trained) and torch.equal(copy.deepcopy(layer)(*inputs), trained)


def test_no_call_keeps_a_rounded_copy_of_the_master_weights():
    problem, kept = make_problem(), []
    with problem.buffer(2) as buffer:
        layer = make_layer(problem, buffer, torch.float32)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
            layer.forward_in_chunks(*problem.inputs(9))
    assert {each.data_ptr() for each in kept if each.dim() == 3} == {
        each.data_ptr() for each in layer.parameters() if each.dim() == 3
    }


def test_a_trained_state_opens_in_a_layer_for_inference(device):
    problem = make_problem(device)
    inputs = problem.inputs(9)
    with problem.buffer(9) as buffer:
        trained, served = make_layer(problem, buffer).float(), make_layer(problem, buffer, trainable=False)
        trained(*inputs).sum().backward()
        torch.optim.SGD(trained.parameters(), 0.01).step()
        with pytest.raises(TypeError, match=r"l1_blocks has dtype torch\.float32"):
            served.load_state_dict(trained.state_dict())
        served.load_state_dict(trained.bfloat16().state_dict())
        assert not list(served.parameters()) and "encoding=bf16" in repr(trained.float())
        assert_same_bits(served(*inputs), trained(*inputs).detach())


def test_a_batch_above_the_capacity_and_a_frozen_layer_with_a_placement():
    problem = make_problem()
    batch = problem.batch(20)
    del batch["shared_gate"]
    with problem.buffer(20) as buffer:
        expected = problem.gradients(batch, buffer)
    with problem.buffer(8) as small, problem.buffer(8, num_slots=10) as wide:
        layers = make_layer(problem, small), problem.module(wide, [7, 6, 5, 4, 3, 2, 1, 0, 3, 3])
        for layer in layers:
            x = batch["x"].clone().requires_grad_()
            layer.forward_in_chunks(x, batch["topk_idx"], batch["topk_weights"]).backward(batch["of_y"])
            assert_same_bits(x.grad, expected["x"])
    assert testing.relative_error(layers[0].l1_blocks.grad, expected["l1_weights"]) <= LIMIT


def test_a_rank_on_which_nothing_needs_a_gradient_still_serves_its_peer():
    problem = make_problem()
    inputs = [problem.inputs(9), problem.inputs(0)]
    inputs[0].x.requires_grad_()
    with problem.ranks(2, 9, timeout_s=20) as ranks:
        ranks.run(lambda own: make_layer(problem, own).requires_grad_(False)(*inputs[own.rank]).sum().backward())
    with problem.buffer(9) as buffer:
        assert_same_bits(
            inputs[0].x.grad, *torch.autograd.grad(make_layer(problem, buffer)(*inputs[0]).sum(), inputs[0].x)
        )


def test_what_is_refused():
    problem, quantized = make_problem(), Layer(CPU, hidden=128, intermediate=64)
    with problem.buffer(9) as buffer:
        for weights in ((), (quantized.l1, quantized.l2)):
            with pytest.raises(TypeError, match="trainable is True, but l1_weights is quantized"):
                megamoe.MegaMoE(buffer, *weights, trainable=True)
        with pytest.raises(ValueError, match="pass placement=None"):
            make_layer(problem, buffer, placement=range(8))
        layer = megamoe.MegaMoE(buffer, encoding="bf16", trainable=True)
        with pytest.raises(ValueError, match="copy into them under no_grad"):
            layer.replace_expert(0, "down", problem.l2[0])
        with pytest.raises(TypeError, match="not its parameters"):
            training.clip_grad_norm_(layer.parameters(), 1.0)
        with pytest.raises(ValueError, match="max_norm is 0"):
            training.clip_grad_norm_(layer, 0)
        with pytest.raises(ValueError, match="there is no default one"):
            training.prepare_data_parallel(layer)


def wrapped(model, kind):
    if "checkpointed" in kind:
        model[0] = checkpoint_wrapper(model[0])
    if "fsdp" not in kind:
        replicated = DistributedDataParallel(model)
        return torch.compile(replicated) if "compiled" in kind else replicated
    device = model[1].gate.device.type
    mesh = DeviceMesh.from_group(dist.new_group(backend="nccl") if device == "cuda" else dist.group.WORLD, device)
    ignored = training.prepare_data_parallel(model)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, ignored_params=ignored)
    return model


def make_optimizer(model):
    experts = [each for name, each in model.named_parameters() if ".l" in name]
    others = [each for name, each in model.named_parameters() if ".l" not in name]
    return torch.optim.AdamW([{"params": experts}, {"params": others}], lr=0.01)


def train_beside_one_rank(rank, device, kind, experts_on, folder):
    problem, world = make_problem(device), dist.get_world_size()
    group, _ = dist.new_subgroups(experts_on)
    batches = [[problem.inputs(9 * (place != 1 or step > 0)).x.float() for place in range(world)] for step in range(3)]
    with problem.buffer(9, group, timeout_s=100) as buffer, problem.buffer(9 * world) as single:
        model, plain = make_model(problem, buffer), make_model(problem, single)
        run = wrapped(model, kind)
        for step in batches[:2]:
            run(step[rank]).square().sum().backward()
            (plain(torch.cat(step)).square().sum() / world).backward()
        norms = training.clip_grad_norm_(model, 0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert norms[1] > 0.5 and testing.relative_error(*norms) <= 2e-3
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            got = ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad
            assert (
                testing.relative_error(got, theirs.grad[own_experts(buffer)] if ".l" in name else theirs.grad) <= 6e-3
            )

        def step(model, run, optimizer):
            optimizer.zero_grad()
            run(batches[2][rank]).square().sum().backward()
            optimizer.step()
            return run(batches[2][rank]).detach()

        def state_of(model, optimizer):
            return {
                "model": megamoe.sharded_state_dict(model),
                "optimizer": training.optimizer_state_dict(model, optimizer),
            }

        def resume(model):
            optimizer = make_optimizer(model)
            dcp.load(state := state_of(model, optimizer), checkpoint_id=folder / "saved")
            model.load_state_dict(state["model"])
            training.load_optimizer_state_dict(model, optimizer, state["optimizer"])
            return optimizer

        optimizer = make_optimizer(model)
        optimizer.step()
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / "saved")
        moments = optimizer.state[model[1].experts.l1_blocks]["exp_avg"].clone()
        expected, again = step(model, run, optimizer), make_model(problem, buffer)
        run = wrapped(again, kind)
        assert torch.equal(step(again, run, resume(again)), expected)
        plain.zero_grad()
        assert torch.equal(resume(plain).state[plain[1].experts.l1_blocks]["exp_avg"][own_experts(buffer)], moments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "experts_on"),
    [("ddp", 2, 2), ("ddp checkpointed", 4, 2), ("ddp compiled", 2, 2), ("fsdp", 2, 2), ("fsdp checkpointed", 4, 2)],
)
def test_data_parallelism_gives_the_gradients_of_one_rank_and_resumes(device, tmp_path, kind, ranks, experts_on):
    codes = exit_codes(train_beside_one_rank, ranks, tmp_path, device, kind, experts_on, tmp_path, limit_s=400)
    assert codes == [0] * ranks


def wrap_carelessly(rank):
    problem = make_problem()
    with problem.buffer(9, dist.group.WORLD) as buffer:
        with pytest.raises(ValueError, match="ranks that hold different experts"):
            fully_shard(make_model(problem, buffer), mesh=init_device_mesh("cpu", (2,)))

        layer, alone, inputs = make_layer(problem, buffer), make_layer(problem, buffer), problem.inputs(9)
        replicated = DistributedDataParallel(layer)
        assert torch.equal(layer.l1_blocks, alone.l1_blocks)
        training.prepare_data_parallel(layer)  # which does not average twice
        for each in (replicated, alone):
            each(*inputs).sum().backward()
        assert torch.equal(2 * layer.l2_blocks.grad, alone.l2_blocks.grad)

        layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
        layer(*inputs).sum().backward()
        assert torch.equal(2 * layer.l2_blocks.grad, alone.l2_blocks.grad)


@pytest.mark.slow
def test_no_wrapper_mixes_the_experts(tmp_path):
    assert exit_codes(wrap_carelessly, 2, tmp_path) == [0, 0]


def clip_in_each_way(rank, kind):
    problem = make_problem()
    x = [problem.inputs(9).x.float() for _ in range(2)][rank]
    with problem.buffer(9, dist.group.WORLD) as buffer:
        model = make_model(problem, buffer)
        run, optimizer = wrapped(model, kind), make_optimizer(model)
        learning = [each for name, each in model.named_parameters() if kind == "ddp" or ".l" in name]

        def warns_after(clip, step=optimizer.step):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                run(x).square().sum().backward()
            clip()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                step()
            return [each.filename for each in caught if "use megamoe.training.clip_grad_norm_" in str(each.message)]

        assert not warns_after(lambda: None)
        assert not warns_after(lambda: training.clip_grad_norm_(model, 0.5))
        for foreach in (False, True):
            assert warns_after(partial(nn.utils.clip_grad_norm_, learning, 0.5, foreach=foreach)) == [__file__]
        assert not warns_after(lambda: None)
        assert not warns_after(lambda: None, torch.compile(optimizer.step, backend="eager"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_pytorchs_clipping_gets_a_warning(tmp_path, kind):
    assert exit_codes(clip_in_each_way, 2, tmp_path, kind) == [0, 0]
