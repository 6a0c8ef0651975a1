import os
import sys

# Several ranks on one GPU need a hardware queue each; CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import pytest
import torch
from hypothesis import HealthCheck, settings
from megamoe._runtime.devices import why_unsupported

pytest.register_assert_rewrite("layers")

# The default is seeded and quick. --hypothesis-profile=long draws new examples on each run.
common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **common)
settings.register_profile("long", max_examples=500, derandomize=False, print_blob=True, **common)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))
    if reason := why_unsupported(torch.device("cuda")):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason.partition(';')[0]}"))


@pytest.fixture(autouse=True)
def forget_compiled_graphs():
    """Each new buffer is a new graph, and PyTorch stops compiling a function after a few."""
    yield
    if (dynamo := sys.modules.get("torch._dynamo")) and dynamo.utils.counters["stats"]:
        dynamo.reset()
        dynamo.utils.counters.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def gpu():
    yield torch.device("cuda", 0)
    torch.cuda.empty_cache()


@pytest.fixture
def generator(device):
    return torch.Generator(device).manual_seed(0)
