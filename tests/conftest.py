import gc
import os
from contextlib import nullcontext

import pytest
import torch
from random_programs.verifying import verify_every_pass
from support import SIMULATED, Machine

import wavegen as wg

pytest_plugins = ["completeness", "sweeps"]

_GPUS = [pytest.param("gpu", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []


def pytest_configure(config):
    verify_every_pass()
    if config.getoption("numprocesses", None):  # the workers fill the cores, so more threads would only spin
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Kernels keep their graphs for the whole run, and each full collection would walk them all again."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(request, tmp_path_factory):
    """One for the run, which its workers share."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if hasattr(request.config, "workerinput") else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAVEGEN_CACHE_DIR", str(run / "kernels"))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *SIMULATED, *_GPUS])
def machine(request):
    """Each machine at hand. A simulated one is active for the whole test."""
    machine = Machine(request.param)
    with wg.simulate(machine.name) if machine.simulated else nullcontext():
        yield machine


@pytest.fixture(params=["cpu", *_GPUS])
def hardware(request):
    """Each machine that is not simulated."""
    return Machine(request.param)


@pytest.fixture(params=["sm_90a", *_GPUS])
def hopper(request):
    """The simulated machine that has TMA and wgmma, and a GPU."""
    machine = Machine(request.param)
    with wg.simulate(machine.name) if machine.simulated else nullcontext():
        yield machine
