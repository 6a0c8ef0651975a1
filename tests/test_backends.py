"""The choice between the GPU back ends. MEGAMOE_BACKEND=portable runs every other test on the portable one."""

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import testing
from megamoe._runtime import devices
from megamoe.bench.models import Storage


@pytest.fixture
def environment(monkeypatch):
    for name in (devices.BACKEND_VARIABLE, devices.SHARED_MEMORY_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    devices._default_choice.cache_clear()
    yield monkeypatch
    devices._default_choice.cache_clear()


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), "wgmma"), ((10, 3), "portable"), ((12, 0), "portable")])
def test_each_gpu_gets_its_back_end(environment, capability, expected):
    environment.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    gpu = torch.device("cuda", 0)
    assert devices.backend_name(gpu) == expected
    with megamoe.use_backend("portable"):
        assert devices.backend_name(gpu) == "portable"
    assert devices.backend_name(gpu) == expected
    if expected == "portable":
        with megamoe.use_backend("wgmma"), pytest.raises(ValueError, match="is no Hopper GPU; use 'portable'"):
            devices.backend_name(gpu)


@pytest.mark.parametrize(
    ("backend", "kib", "message"),
    [
        ("tcgen05", "", "MEGAMOE_BACKEND is 'tcgen05'; use 'auto' or 'wgmma' or 'portable'"),
        ("portable", "98", "MEGAMOE_SHARED_MEMORY_KIB is 98; use an integer from 99 to 227"),
        ("portable", "99k", "MEGAMOE_SHARED_MEMORY_KIB is '99k'"),
        ("", "99", "only the portable back end takes; set MEGAMOE_BACKEND"),
    ],
)
def test_bad_settings_are_refused(environment, backend, kib, message):
    environment.setenv(devices.BACKEND_VARIABLE, backend)
    environment.setenv(devices.SHARED_MEMORY_VARIABLE, kib)
    with pytest.raises(ValueError, match=message):
        devices.backend_name(torch.device("cuda", 0))


@pytest.mark.gpu
def test_the_portable_one_takes_the_same_weights_and_its_bits_do_not_follow_shared_memory(gpu):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, which runs both")
    layer = Layer(gpu, hidden=2048, intermediate=1088, storage=Storage("mxfp4", "block_fp8"))
    inputs, outputs = layer.inputs(700), []
    for backend, kib in (("wgmma", None), ("portable", None), ("portable", 99)):
        with megamoe.use_backend(backend, shared_memory_kib=kib):
            outputs.append(layer.expected(inputs))
    assert 0 < testing.relative_error(outputs[1], outputs[0]) < 2e-2
    assert_same_bits(outputs[2], outputs[1])
