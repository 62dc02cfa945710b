"""The report in a terminal, in a notebook, as JSON, as a picture and in the log."""

import functools
import json
from xml.etree import ElementTree

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import nzpass
from nzpass.report import hints
from tests.api.test_api import python
from tests.harness import numbered, without_code_generation
from tests.programs import function_of

pytestmark = pytest.mark.usefixtures("round_by_round")


def model(x):
    kept = x[x > 50]  # <script>alert("&")</script>
    if len(kept) > 2:
        kept = kept + 1
    if kept.sum() > 0:
        kept = kept * 2
    for label in kept.unique():
        x = x + label
    return x


@pytest.fixture(scope="module")
def report():
    return nzpass.explain(model, options={"disable": ["flatten_loops"]})(numbered([2**18]) % 53)


def test_one_run_lists_every_blocker(report):
    lines = [blocker.line - model.__code__.co_firstlineno for blocker in report.blockers]
    assert lines == [2, 4, 6]
    assert all(blocker.reason in str(report) for blocker in report.blockers)
    assert "hint" not in str(report)


@functools.lru_cache
def noise():
    return torch.rand(4)


LOOP = "for c in n.unique():"
# For each hint, a program that gets it and the edit that it asks for.
HINTS = {
    hints.NAMED_SQUEEZE: (["return x[m.nonzero().squeeze()]"], "squeeze()", "squeeze(1)"),
    hints.ONE_MASK: (["return x[m] * x[n < 2]"], "n < 2", "m"),
    hints.NO_WRITE: (["y = x * 2", LOOP, "    y += x[n == c].sum()", "return y"], "+=", "= y +"),
    hints.NEW_VARIABLE: (["y = n * 2", "y.set_(n[m])", "return y"], ".set_", " = "),
    hints.NOT_IN_PLACE: (["return n[m].unsqueeze_(0)"], "unsqueeze_", "unsqueeze"),
    hints.DETACH: (["return x.unique()"], "x.", "x.detach()."),
    hints.TENSOR_NUMBER: (["return x * 2 ** len(x[m])"], "len(x[m])", "m.sum()"),
    hints.CALL_OUTSIDE: (["return x[m] * noise()"], "noise()", "drawn"),
    hints.NO_OUT: (["return torch.nonzero(m, out=n.new_empty(0))"], ", out=n.new_empty(0)", ""),
}


@pytest.mark.parametrize("hint", sorted(hints.ALL))
def test_following_a_hint_removes_its_blocker(hint):
    lines, old, new = HINTS[hint]

    def blockers(lines, folder="own"):
        function = function_of(f"/{folder}/{hash(tuple(lines))}.py", "x, m, n", lines)
        function.__globals__.update(noise=noise, drawn=noise())
        given = numbered((6, 4)).requires_grad_(), torch.arange(6) < 4, torch.arange(6) % 3
        with without_code_generation():
            found = nzpass.explain(function)(*given).blockers
        return [blocker for blocker in found if blocker.source() != LOOP]

    (blocker,) = blockers(lines)
    assert blocker.hint == hint and hint in str(blocker) and old in blocker.source()
    assert not blockers([line.replace(old, new) for line in lines])
    assert [blocker.hint for blocker in blockers(lines, "site-packages")] == [""]


def test_timing_says_where_the_time_goes():
    def step(x, labels, weight):
        return [(x[labels == c] @ weight).sin().cumsum(0).sum() for c in labels.unique()]

    stream = [(torch.rand(n, 8), torch.arange(n) % 3, torch.rand(8, 8)) for n in (9000, 7000)]
    results = []
    report = nzpass.explain(step).time(stream, then=results.append)
    timing = report.timing
    torch.testing.assert_close(results[0], step(*stream[0]), rtol=1e-4, atol=0)
    assert len(timing.shares) == 6 and min(timing.shares.values()) > 0
    assert sum(timing.shares.values()) == pytest.approx(1) and "cumsum" in timing.aten_ops
    assert [each.calls for each in timing.compiles] == [2, 6]
    assert all(each.compiled and each.seconds > 0 for each in timing.compiles)
    assert json.loads(report.to_json())["timing"]["seconds"] == timing.seconds
    for seconds, words in ((timing.eager_seconds / 2, "helped: 2.00x"), (9e9, "did not")):
        timing.seconds = seconds
        assert str(report).startswith(f"nzpass {words}") and words in report._repr_html_()
    with pytest.raises(nzpass.OptionError, match="a tuple of arguments"):
        nzpass.explain(step).time([torch.rand(3)])


def test_json(report):
    loaded = json.loads(report.to_json())
    assert list(loaded) == ["graphs", "sites", "blockers", "decisions", "code"]
    assert nzpass.Site(**loaded["sites"][0]) == report.sites[0]
    assert [nzpass.Blocker(**blocker) for blocker in loaded["blockers"]] == report.blockers


def test_a_notebook_shows_source_as_text(report):
    page = report._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "<svg" in page


def test_the_picture_has_the_graph_before_and_after(report):
    texts = [element.text for element in ElementTree.fromstring(report.to_svg()).iter()]
    after = texts.index("graph 1, after")
    assert "index" in texts[:after] and "compress" not in texts[:after]
    assert "compress" in texts[after:] and "index" not in texts[after:]


def test_torch_logs(tmp_path):
    code = """
import os, sys
os.dup2(1, 2)
import torch, nzpass
nzpass.explain(lambda x: x[x > 0])(torch.randn(9))
"""
    said = python(code, tmp_path, TORCH_LOGS="+nzpass")
    assert "index: lowered, as scan and compress" in said and "the graph after spell" in said


def test_a_graph_with_no_site_compiles_to_stocks_code():
    def plain(x, weight):
        x = (x @ weight).softmax(-1)
        x[1:, :2] = x.var()
        return x[torch.arange(2)].cumsum(0) > x.count_nonzero(0)

    ours, stock = (
        run_and_get_code(torch.compile(plain, backend=name), torch.ones(4, 4), torch.ones(4, 4))[1]
        for name in ("nzpass", "inductor")
    )
    assert ours and [c.partition("\n")[2] for c in ours] == [c.partition("\n")[2] for c in stock]
