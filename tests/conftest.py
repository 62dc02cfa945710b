import hypothesis
import pytest
import torch

from nzpass import pipeline
from tests.harness import CPP, TARGETS
from tests.verifier import verify

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(pipeline, "observers", [verify])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Each kind of kernel, on the device that runs it."""
    return request.param


@pytest.fixture
def cpp():
    return CPP
