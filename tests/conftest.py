import zlib
from importlib.util import find_spec

import pytest
import torch

from nzpass import crashes, pipeline
from nzpass.capture.loops.candidates import Candidates
from nzpass.runtime import accounts
from tests.harness import CPP, CUDA, EMULATED, TARGETS
from tests.verifier import verify


def pytest_configure():
    if find_spec("hypothesis"):
        from hypothesis import HealthCheck, settings

        unchecked = {"deadline": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("seeded", derandomize=True, max_examples=40, **unchecked)
        settings.load_profile("seeded")


# `pytest -m gpu` has to run where there is nothing but torch, Triton and pytest.
NEEDS = {
    "test_catalogue.py": ["expecttest"],
    "test_deployment.py": ["numpy"],
    "test_docs.py": ["expecttest"],
    "test_table.py": ["expecttest", "numpy"],
    "test_cpp.py": ["expecttest"],
    "test_opinfo.py": ["expecttest", "numpy"],
    "test_properties.py": ["hypothesis"],
    "test_sharded.py": ["expecttest", "hypothesis", "numpy"],
}


def pytest_ignore_collect(collection_path, config):
    missing = not all(map(find_spec, NEEDS.get(collection_path.name, ())))
    return (missing and config.option.markexpr == "gpu") or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The portable and emulated kernels take long, so CI runs a sample that the names choose."""
    periods = {"portable": 24, "emulated": 10}
    for item in items:
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        if zlib.crc32(item.name.encode()) % periods.get(str(target), 1):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def _fail(fault, where):
    """A crash in nzpass fails a test, where a user would get a fallback and a warning."""
    raise pytest.fail.Exception(f"nzpass crashed at {where}: {fault!r}") from fault


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(pipeline, "observers", [verify])
    monkeypatch.setattr(crashes, "warn", _fail)
    monkeypatch.setattr(accounts, "may_time", lambda: False)  # no test depends on a timing
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def gpu():
    """An emulated GPU, for all that the test compiles."""
    if torch.cuda.is_available() or not find_spec("triton") or not find_spec("numpy"):
        pytest.skip("the emulation needs Triton, NumPy and a machine with no GPU")
    from tests.emulation.gpu import emulated_gpu

    with emulated_gpu() as device:
        yield device


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each kind of kernel, on the device that runs it."""
    if request.param is EMULATED:
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(params=[EMULATED, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def triton(request):
    """The Triton kernels, on the emulated GPU and on a real one."""
    if request.param is EMULATED:
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def cpp():
    return CPP


@pytest.fixture
def round_by_round(monkeypatch):
    """No loop is flattened, so that a test sees how the others are compiled."""
    monkeypatch.setattr(Candidates, "at", lambda self, where: None)
