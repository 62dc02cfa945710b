"""Which kernels a device gets, and its limits, on fake tensors."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import nzpass
from nzpass.kernels.choice import kernels_for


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
