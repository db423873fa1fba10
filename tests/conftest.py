"""The `device` fixture runs one test body on every backend."""

import importlib
import os

# Idle threads that spin would starve a second test process. OpenMP reads this as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

import rcnn_ops
from benchmarks import workloads
from rcnn_ops import _C

HAS_CUDA = torch.cuda.is_available() and rcnn_ops.build_info()["cuda_loaded"]
BACKENDS = [
    *[pytest.param(f"cpu-{isa}", marks=pytest.mark.cpu) for isa in _C.supported_isas()],
    pytest.param("emulated", marks=pytest.mark.emulated),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def torchscript_or_skip(monkeypatch):
    """torch 2.16 has no TorchScript, so there a test is skipped at the line that asks for it."""

    def skip(*args, **kwargs):
        pytest.skip("this torch has no TorchScript")

    for name in {"script", "trace"} - set(dir(torch.jit)):
        monkeypatch.setattr(torch.jit, name, skip, raising=False)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Routes the ops to a backend and names it: "cpu", "emulated" or "cuda"."""
    name, _, isa = request.param.partition("-")
    if name == "emulated":
        request.getfixturevalue("emulator")
    before = _C.active_isa()
    _C.set_isa(isa or before)
    yield name
    _C.set_isa(before)


@pytest.fixture
def device(backend):
    """Where a backend's tensors live."""
    return torch.device("cuda" if backend == "cuda" else "cpu")


@pytest.fixture
def emulator():
    """Runs the CUDA kernels, emulated, in place of the CPU kernels."""
    with importlib.import_module("tests.emulator").installed() as handle:
        yield handle


@pytest.fixture
def data():
    """The folder of real inputs."""
    folder = workloads.data_folder()
    if folder is None:
        pytest.skip("RCNN_OPS_DATA is not set")
    return folder
