"""Bad input, and what falls back."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import nzpass
from tests.api.test_api import python
from tests.harness import numbered, random_mask

X, MASK = numbered((4, 5)), numbered((4, 5)) > 50

REFUSED = {
    "mask too short": lambda x, m: x[m[:3]],
    "mask on the wrong dimension": lambda x, m: x[:, m[:, 0]],
    "mask with too many dimensions": lambda x, m: x[0][m],
    "float mask": lambda x, m: x[m.float()],
    "int8 mask": lambda x, m: x[m.to(torch.int8)],
    "uint8 mask too short": lambda x, m: x[m[:3].to(torch.uint8)],
    "count that does not broadcast": lambda x, m: x[m[:, 4], [0, 1, 2, 3, 4]],
    "mixed mask too short": lambda x, m: x[m[:3, 4], [0, 1]],
    "masked_select, float mask": lambda x, m: x.masked_select(m.float()),
    "masked_select, uint8 mask": lambda x, m: x.masked_select(m.to(torch.uint8)),
    "masked_select, no broadcast": lambda x, m: x.masked_select(m[:3]),
    "masked_select, two devices": lambda x, m: x.masked_select(m.to("meta")),
    "index, two devices": lambda x, m: x[m.to("meta")],
    "nonzero of uint16": lambda x, m: x.to(torch.uint16).nonzero(),
    "values of another dtype": lambda x, m: x.index_put((m[:, 0],), x[0].double()),
    "values that are too wide": lambda x, m: x.index_put((m[:, 0],), x[0, :4]),
    "masked_scatter, another dtype": lambda x, m: x.masked_scatter(m, x.double()),
    "masked_scatter, uint8 mask": lambda x, m: x.masked_scatter(m.to(torch.uint8), x),
    "isin of bool": lambda x, m: torch.isin(m, m),
    "unique of complex": lambda x, m: (x * 1j).unique(),
    "float repeats": lambda x, m: x.repeat_interleave(x[0], 1),
    "too few repeats": lambda x, m: x.repeat_interleave(m[0].long(), 0),
    "bincount of floats": lambda x, m: x[0].bincount(),
    "bincount of a matrix": lambda x, m: x.long().bincount(),
    "too few weights": lambda x, m: x[0].long().bincount(x[:, 0]),
    "negative minlength": lambda x, m: x[0].long().bincount(minlength=-1),
    "negative size": lambda x, m: x.nonzero_static(size=-1),
    "too few values": lambda x, m: x.index_put((m,), x[0, :2]),
}


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_raises_the_same_type(name):
    with pytest.raises((IndexError, RuntimeError)) as eager:
        REFUSED[name](X, MASK)
    with pytest.raises(eager.type) as compiled:
        torch.compile(REFUSED[name], backend="nzpass")(X, MASK)
    assert compiled.type is eager.type


def test_an_error_shows_the_users_line_and_leaves_the_function_working():
    def select(x, mask):
        return x[mask] + 1

    fast = nzpass.compile(select, fullgraph=True)
    with pytest.raises(IndexError, match=r"(?s)shape of the mask.*return x\[mask\] \+ 1"):
        fast(X, MASK[:3])
    torch.testing.assert_close(fast(X, MASK), select(X, MASK))


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"strcit": True}, "'strict'"),
        ({"max_autotuen": True}, "'max_autotune'"),
        ({"kernels": "c++"}, "'cpp'"),
        ({"strict": "true"}, "True"),
        ({"disable": ["share_scan"]}, "'share_scans'"),
        ({"disable": "spell"}, "list of pass names"),
        ({"max_autotune": "yes"}, "max_autotune"),
    ],
)
def test_bad_options_name_the_nearest_valid_one(options, nearest):
    with pytest.raises(nzpass.OptionError, match=nearest):
        nzpass.compile(options=options)
    with pytest.raises(nzpass.OptionError, match=nearest):
        torch.compile(lambda x: x[x > 0], backend="nzpass", options=options)(X)


def test_bad_mode():
    with pytest.raises(nzpass.OptionError, match="'max-autotune'"):
        nzpass.compile(mode="max_autotune")


FALLBACKS = {
    "unique rows of floats": lambda x, m: x.unique(dim=0),
    "no kernel for torch.uint16": lambda x, m: x.to(torch.uint16)[m].to(torch.int32),
    "broadcast with another index": lambda x, m: x.index_put((m[:, 0], torch.arange(2)), x[0, 0]),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_is_right_and_reported_and_strict_refuses_it(cpp, reason):
    mask = torch.arange(20).view(4, 5) % 2 == 0
    check = cpp.compile(FALLBACKS[reason], lowered=False)
    check(X, mask)
    (site,) = check.report.sites
    assert site.action == "fallback" and reason in site.reason
    with pytest.raises(nzpass.UnsupportedError, match=f"(?s){reason}.*line {site.line}"):
        nzpass.compile(FALLBACKS[reason], options={"strict": True})(X, mask)


def test_subclasses_behave_as_under_stock():
    def select(x, mask):
        return (x + 1)[mask] * 2

    two = TwoTensor(X, X * 3)
    got, want = nzpass.compile(select)(two, MASK), select(two, MASK)
    torch.testing.assert_close((got.a, got.b), (want.a, want.b))
    (site,) = nzpass.explain(select)(two, MASK).sites
    assert site.action == "fallback" and "TwoTensor" in site.reason
    with pytest.raises(nzpass.UnsupportedError, match="TwoTensor"):
        nzpass.compile(select, options={"strict": True})(two, MASK)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_behave_as_under_stock():
    def densify(x):
        dense = x.to_dense()
        return dense[dense > 50]

    sparse = (X * random_mask((4, 5), 0.5)).to_sparse()
    torch.testing.assert_close(nzpass.compile(densify)(sparse), densify(sparse))
    assert "sparse" in str(nzpass.explain(densify)(sparse)).lower()

    quantized = torch.quantize_per_tensor(X, 1.0, 0, torch.quint8)
    got = nzpass.compile(lambda x, mask: x[mask])(quantized, MASK)
    torch.testing.assert_close(got.dequantize(), X[MASK])


def test_a_missing_compiler_says_what_to_install(tmp_path):
    code = """
import torch, nzpass
try:
    nzpass.compile(lambda x: x[x > 0])(torch.randn(9))
except nzpass.CompilerError as error:
    print(error)
"""
    message = python(code, tmp_path, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert "Install g++" in message
