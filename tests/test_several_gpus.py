"""What only a machine with several GPUs would show, with stand-ins for PyTorch's and NVIDIA's side."""

import os
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits
from megamoe._layer import collectives
from megamoe._runtime import groups
from megamoe.integrations import transformers as integration
from megamoe.transports import link, nvshmem, symmetric
from processes import exit_codes

HERE = Path(__file__).parent
MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"
FIRST_GPU = torch.device("cuda", 0)


def allocate_with_one_visible_gpu_each(rank):
    def rendezvous(tensor, group):
        if os.environ.get(symmetric.SHARED_GPU_VARIABLE) != "1":
            raise RuntimeError("detected allocations from overlapping devices from different ranks")
        if os.environ.get(MULTICAST) != "1":
            raise RuntimeError("this fabric has no multicast")
        return SimpleNamespace(buffer_ptrs=[tensor.data_ptr()] * 2)

    del os.environ[symmetric.SHARED_GPU_VARIABLE]
    os.environ[MULTICAST] = "0"
    gpu, allocator = SimpleNamespace(uuid=f"GPU-{rank}"), mock.Mock()
    allocator.empty_strided_p2p.return_value = torch.ones(64, dtype=torch.uint8)
    with (
        mock.patch("torch.distributed._symmetric_memory.rendezvous", rendezvous),
        mock.patch("torch._C._distributed_c10d._SymmetricMemory", allocator),
        mock.patch.multiple(torch.cuda, get_device_properties=lambda _: gpu, device=nullcontext, synchronize=id),
    ):
        assert not symmetric.allocate(dist.group.WORLD, 64, FIRST_GPU).local.any()
        gpu.uuid = "GPU-0"
        with pytest.raises(ValueError, match="2 ranks are on 1 GPUs"):
            symmetric.allocate(dist.group.WORLD, 64, FIRST_GPU)
    assert os.environ[MULTICAST] == "0" and symmetric.SHARED_GPU_VARIABLE not in os.environ


@pytest.mark.slow
def test_gpus_are_told_apart_by_uuid_and_need_no_multicast(tmp_path):
    assert exit_codes(allocate_with_one_visible_gpu_each, 2, tmp_path) == [0, 0]


@pytest.mark.parametrize(
    ("config", "carrier"), [("cpu:gloo,cuda:nccl", "cuda"), ("cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_a_groups_back_end_is_read_for_each_kind_of_device(config, carrier, monkeypatch):
    group = mock.Mock(size=lambda: 2)
    monkeypatch.setattr(dist, "get_backend", lambda group: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(link, "StreamLink", lambda *arguments: SimpleNamespace(is_on_stream=True))
    assert collectives.carrier_of(group, FIRST_GPU).type == carrier
    assert link.make_link(group, FIRST_GPU, 1).is_on_stream == (carrier == "cuda")


def test_a_group_made_with_no_back_end_named(device, tmp_path):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("PyTorch gives such a group NCCL alone where it sees a GPU")
    dist.init_process_group(init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        layer = Layer(device)
        inputs = layer.inputs(4)
        with layer.buffer(4, dist.group.WORLD, transport="collective") as buffer:
            assert buffer._transport.link.is_on_stream == (device.type == "cuda")
            assert_same_bits(layer.call(inputs, buffer), layer.expected(inputs))
    finally:
        dist.destroy_process_group()


def test_the_device_guard_creates_no_context_on_the_first_gpu(tmp_path):
    folders = f"-I{HERE / 'stand_ins'}", f"-I{HERE.parent / 'csrc'}"
    source, program = HERE / "stand_ins/device_guard.cpp", tmp_path / "guard"
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", *folders, source, "-o", program], check=True)
    subprocess.run([program], check=True)


def test_a_conversion_meets_on_the_models_gpu(monkeypatch):
    own = torch.device("cuda", 5)
    model = SimpleNamespace(parameters=lambda: [torch.ones(1), SimpleNamespace(is_cuda=True, device=own)])
    monkeypatch.setattr(integration, "take_weights", mock.Mock(side_effect=ValueError("no experts")))
    monkeypatch.setattr(groups, "gather", gather := mock.Mock())
    with pytest.raises(ValueError, match="no experts"):
        integration.convert(model)
    assert gather.call_args.args[2] == own


def test_the_nvshmem_that_is_advised_is_for_pytorchs_cuda(monkeypatch):
    monkeypatch.setenv(nvshmem.LIBRARY_VARIABLE, "/no/such/library.so")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(RuntimeError, match="pip install nvidia-nvshmem-cu12,"):
        nvshmem._library.__wrapped__()
    assert "nvidia-nvshmem" not in (HERE.parent / "pyproject.toml").read_text()
