"""Which kernels a device gets, and its limits, on fake tensors."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import nzpass
from nzpass.graph.expressions import Expression
from nzpass.kernels.choice import kernels_for
from nzpass.sites.declaration import Arguments
from nzpass.sites.registry import SPELLINGS


def traced(shape, device, dtype=torch.float32):
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(shape, dtype=dtype, device=device)
    return make_fx(lambda x: torch.ops.aten.nonzero(x), tracing_mode="fake")(x)


@pytest.mark.parametrize(
    ("device", "kind"),
    [("cpu", "cpp"), ("cuda", "triton"), *((d, "portable") for d in ("mps", "xpu", "mtia"))],
)
def test_default_kernels(device, kind):
    assert kernels_for("auto", torch.device(device)) == kind


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ([2**31 - 1], torch.float32, "fewer than 2^31 - 1 elements"),
        ([2] * 17, torch.float32, "at most 16 dimensions"),
        ([5], torch.float64, "no float64"),
    ],
)
def test_past_a_limit_of_mps_a_site_falls_back_with_one_warning(shape, dtype, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = [nzpass.passes.spell(traced(shape, "mps", dtype)) for _ in range(2)]
    assert [(site.action, reason in site.reason) for site in reports[1].sites] == [
        ("fallback", True)
    ]
    assert len([w for w in caught if reason in str(w.message)]) == 1


@pytest.mark.parametrize("shape", [[2**31 - 2], [2] * 16])
def test_within_the_limits_of_mps_a_site_is_lowered(shape):
    (site,) = nzpass.passes.spell(traced(shape, "mps")).sites
    assert site.action == "lowered"


def test_cpp_kernels_refuse_a_cuda_tensor():
    with pytest.raises(nzpass.OptionError, match=r'(?s)cuda tensor.*kernels="auto"'):
        nzpass.rewrite(traced([5], "cuda"), options={"kernels": "cpp"})


def on_mps(function, *dtypes):
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(50, dtype=dtype, device="mps") for dtype in dtypes]
    return make_fx(function, tracing_mode="fake")(*inputs)


@pytest.mark.parametrize("isin", [lambda x: torch.isin(x, 0.1), lambda x: torch.isin(0.1, x)])
def test_isin_makes_no_float64_on_mps(isin):
    module = on_mps(isin, torch.float32)
    (site,) = nzpass.passes.spell(module).sites
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes}
    assert site.action == "lowered" and torch.float64 not in dtypes


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.float32])
def test_bincount_on_mps_falls_back_unless_its_weights_are_float32(dtype):
    with FakeTensorMode(shape_env=ShapeEnv()):
        bins, weights = (torch.empty(50, dtype=d, device="mps") for d in (torch.int64, dtype))
    given = Arguments(self=bins, weights=weights, minlength=0)
    reason = SPELLINGS["bincount"].obstacle(given)
    assert reason is None if dtype == torch.float32 else "float64" in reason


@pytest.mark.parametrize(
    ("device", "operation", "constant"),
    [
        ("cpu", "div", 0.001),
        ("mps", "div", 0.001),
        ("cuda", "mul", 1000.0),
        ("xpu", "mul", 999.99994),
    ],
)
def test_a_predicate_divides_by_a_scalar_as_the_devices_eager_does(device, operation, constant):
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(50, device=device)
    graph = make_fx(lambda x: x / 0.001 > 7, tracing_mode="fake")(x).graph
    steps = Expression.predicate(graph.output_node().args[0], lambda node: True).steps
    (quotient,) = (step for step in steps if step.op in ("mul", "div"))
    assert quotient.op == operation
    assert steps[quotient.args[1]].args == (torch.tensor(constant).item(),)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sharded_bincount_adds_weights_atomically_only_if_that_is_allowed(
    deterministic, monkeypatch
):
    def describing(bins, weights=None):
        operands = {"input": bins} | ({} if weights is None else {"weights": weights})
        return SimpleNamespace(operands=operands, merged=None)

    # A mesh of GPUs cannot be made without them, so these stand for DTensors.
    monkeypatch.setattr("nzpass.sites.bincount.replicated", lambda *roles: describing)
    with FakeTensorMode(shape_env=ShapeEnv()):
        bins, weights = (
            torch.empty(50, dtype=d, device="cuda") for d in (torch.int64, torch.float)
        )
    describe = SPELLINGS["bincount"].on_shards["bincount"]
    torch.use_deterministic_algorithms(deterministic)
    try:
        assert bool(describe(bins, weights).merged) != deterministic and describe(bins).merged
    finally:
        torch.use_deterministic_algorithms(False)
