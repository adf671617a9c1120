import gc
import signal

import pyro
import pytest
import reference
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device that the tests run on")
    parser.addoption("--seed", type=int, default=0, help="moves the samplers' seeds; every test should pass with any")


def pytest_configure(config):
    reference.SEED_OFFSET = 1000 * config.getoption("--seed")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # some tests send it, and a background job ignores it


def pytest_collection_finish():
    """Spare the garbage collector the libraries' objects, which it would search again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture
def unfused(monkeypatch):
    """Linear models take the general kernels."""
    monkeypatch.setattr("pyro_shuffle.infer.mcmc.kernels.fused_linear.LineSweep.qualifying", lambda *_: None)


@pytest.fixture
def unchecked(monkeypatch):
    """Fits look for no findings, which saves a test that reads none a tenth of its time."""
    monkeypatch.setattr("pyro_shuffle.diagnostics.diagnosis.CHECKS", {})


@pytest.fixture
def defaults(device):
    """For running Pyro programs by hand: float64 on the device, a fixed seed and an empty parameter store."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(reference.seeded(0))
    with device, pyro.get_param_store().scope():
        yield
    torch.set_default_dtype(previous)


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("the fused kernels run only on a CPU")
    return device
