"""nzpass.rewrite, and the ops that it leaves in a graph."""

import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import nzpass
from tests.harness import assert_same, numbered, quick, random_mask

aten, ops = torch.ops.aten, torch.ops.nzpass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, mask):
        kept = x[mask] * self.scale + x.masked_select(mask)
        rows = x.index_select(0, (x[:, 0] > 20).nonzero().squeeze(1))
        return (
            kept,
            rows,
            torch.where(mask),
            mask.argwhere(),
            x.nonzero(as_tuple=True),
            x[mask[:, 0]],
        )


def inputs(rows=6, density=0.5):
    return numbered((rows, 5)), random_mask((rows, 5), density)


def targets(module):
    return [node.target for node in module.graph.nodes]


def assert_rewritten(module):
    sites = {
        aten.nonzero.default,
        aten.masked_select.default,
        aten.index.Tensor,
        aten.where.default,
    }
    assert not sites & set(targets(module))
    assert targets(module).count(ops.scan.default) == 4


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_graph_module(cpp, mode):
    model = Model().requires_grad_(False)
    original = make_fx(lambda x, m: model(x, m), tracing_mode=mode, _allow_non_fake_inputs=True)(
        *inputs()
    )
    before = original.print_readable(print_output=False)
    rewritten = nzpass.rewrite(original)
    assert original.print_readable(print_output=False) == before
    assert_rewritten(rewritten)
    for density in (0.5, 0, 1):
        example = inputs(density=density)
        assert_same(rewritten(*example), model(*example))
    check = cpp.compile(rewritten, lowered=False, fullgraph=True)
    check(*inputs())
    assert check.calls("scan") == 4


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("dynamic", quick([True], [False, True]))
def test_exported_program(cpp, dynamic, decompose):
    model, rows = Model(), torch.export.Dim("rows")
    program = torch.export.export(
        model, inputs(), dynamic_shapes=[{0: rows}] * 2 if dynamic else None
    )
    program = program.run_decompositions() if decompose else program
    before = str(program)
    rewritten = nzpass.rewrite(program)
    assert isinstance(rewritten, torch.export.ExportedProgram)
    assert str(program) == before
    assert_rewritten(rewritten.graph_module)

    stored = io.BytesIO()
    torch.export.save(rewritten, stored)
    loaded = torch.export.load(stored).module()
    example = inputs(9 if dynamic else 6)
    assert_same(loaded(*example), model(*example))
    check = cpp.compile(loaded, lowered=False)
    check(*example)
    assert check.calls("scan") == 4


class Family(nn.Module):
    def forward(self, x, mask, counts):
        y = x.clone()
        y[mask[:, 0]] = x[0]
        y.masked_scatter_(mask, x)
        y[mask] = x[mask] * 2
        return (
            *(y, torch.isin(x, counts), x.count_nonzero(), mask.nonzero_static(size=4)),
            *(counts.unique(return_inverse=True, return_counts=True), counts.bincount()),
            x.repeat_interleave(counts, 0),
        )


@pytest.mark.parametrize("decompose", [False, True])
def test_the_whole_family_is_stored_and_loaded(cpp, decompose):
    def example():
        return *inputs(), torch.randint(4, [6])

    program = torch.export.export(Family(), example())
    program = program.run_decompositions({}) if decompose else program
    stored = io.BytesIO()
    torch.export.save(nzpass.rewrite(program, options={"strict": True}), stored)
    loaded, given = torch.export.load(stored).module(), example()
    assert_same(loaded(*given), Family()(*given))
    check = cpp.compile(loaded, lowered=False, fullgraph=True)
    check(*given)
    assert all(check.calls(kernel) for kernel in ("expand", "sort", "repeat", "histogram"))


def test_mutations_in_a_graph_are_respected():
    def mutating(x, mask):
        first, index, positive = x[mask], mask.nonzero()[:, 0], x > 50
        mask[:2].logical_not_()
        index.sub_(1)
        x.neg_()
        return first, x[mask], x[index], x[positive], x[x > 50]

    rewritten = nzpass.rewrite(
        make_fx(mutating, tracing_mode="fake")(numbered([20]), random_mask(20, 0.5))
    )
    mask = random_mask(20, 0.5)
    assert_same(rewritten(numbered([20]), mask.clone()), mutating(numbered([20]), mask.clone()))


def test_strict_and_bad_arguments():
    graph = make_fx(lambda x: x.unique(dim=0), tracing_mode="fake")(numbered([5]))
    assert targets(nzpass.rewrite(graph)) == targets(graph)
    with pytest.raises(nzpass.UnsupportedError, match="unique"):
        nzpass.rewrite(graph, options={"strict": True})
    with pytest.raises(nzpass.UnsupportedError, match="ATen graph"):
        nzpass.rewrite(torch.fx.symbolic_trace(lambda x: x.nonzero()))
    with pytest.raises(TypeError, match="GraphModule"):
        nzpass.rewrite(Model())


def test_stored_schemas_are_stable():
    public = sorted(name for name in ops if not name.startswith("_"))
    assert [str(getattr(ops, name).default._schema) for name in public] == [
        "nzpass::check(Tensor numbers, SymInt place, SymInt least, SymInt most, str message) -> Tensor",
        "nzpass::compress(Tensor selection, Tensor source, SymInt dim, SymInt ndim, SymInt count) -> Tensor",
        "nzpass::compress_static(Tensor selection, Tensor source, SymInt dim, SymInt ndim, SymInt size) -> Tensor",
        "nzpass::coordinates(Tensor selection, SymInt[] shape, SymInt count) -> Tensor",
        "nzpass::coordinates_static(Tensor selection, SymInt[] shape, SymInt size, SymInt fill) -> Tensor",
        "nzpass::expand(Tensor selection, Tensor values, Tensor base, SymInt dim, SymInt ndim) -> Tensor",
        "nzpass::expand_static(Tensor selection, Tensor values, Tensor base, SymInt dim, SymInt ndim) -> Tensor",
        "nzpass::grouped_mm(Tensor rows, Tensor matrices, Tensor ends) -> Tensor",
        "nzpass::grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor",
        "nzpass::histogram(Tensor bins, Tensor? weights, SymInt size) -> Tensor",
        "nzpass::isin(Tensor elements, Tensor members) -> Tensor",
        "nzpass::repeat(Tensor summary, Tensor counts, Tensor? source, SymInt dim, SymInt total) -> Tensor",
        "nzpass::scan(Tensor mask) -> Tensor",
        "nzpass::scan_runs(Tensor values) -> Tensor",
        "nzpass::segment_cumsum(Tensor values, Tensor groups) -> Tensor",
        "nzpass::sort(Tensor values, bool positions) -> Tensor",
        "nzpass::tally(Tensor counts) -> Tensor",
    ]


def test_kernels_write_the_documented_selection(target):
    mask = torch.zeros(1030, dtype=torch.bool)
    mask[[0, 63, 65, 1029]] = True
    words = [1 - 2**63, 2, *[0] * 14, 32, *[0] * 15]
    check = target.compile(lambda m: ops.scan(m), lowered=False)
    assert check(mask).tolist() == [*words, 0, 3, 4]


def test_ops_have_consistent_fakes_and_gradients():
    mask = random_mask((4, 5), 0.5)
    selection, count = ops.scan(mask), int(mask.sum())
    full = torch.randn(2, 4, 5, 3, dtype=torch.float64, requires_grad=True)
    packed = torch.randn(2, count, 3, dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(ops.scan, (mask,))
    torch.library.opcheck(ops.coordinates, (selection, [4, 5], count))
    torch.library.opcheck(ops.compress, (selection, full, 1, 2, count))
    torch.library.opcheck(ops.expand, (selection, packed, full, 1, 2))
    assert torch.autograd.gradcheck(lambda x: ops.compress(selection, x, 1, 2, count), full)
    assert torch.autograd.gradcheck(lambda v, x: ops.expand(selection, v, x, 1, 2), (packed, full))

    counts = torch.tensor([2, 0, 1, 3])
    summary = ops.tally(counts)
    for op, *arguments in [
        (ops.coordinates_static, selection, [4, 5], 30, -1),
        (ops.compress_static, selection, full, 1, 2, 30),
        (ops.expand_static, selection, packed[:, :3], full, 1, 2),
        (ops.repeat, summary, counts, full, 1, 6),
        *((op, counts) for op in (ops.scan_runs, ops.tally)),
        (ops.sort, counts, True),
        (ops.isin, counts, summary),
        (ops.histogram, counts, None, 3),
        (ops.check, summary, 0, 6, 6, ""),
    ]:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        if any(a is full for a in arguments):
            assert torch.autograd.gradcheck(op, arguments)


def test_a_wrong_count_is_an_error():
    def compress(x, mask):
        return ops.compress(ops.scan(mask), x, 0, 1, 3)

    for function in (compress, nzpass.compile(compress)):
        with pytest.raises(RuntimeError, match="count does not match"):
            function(numbered([9]), torch.ones(9, dtype=torch.bool))


def test_hidden_mutations_and_conjugates_in_an_export():
    class Normalising(nn.Module):
        def forward(self, x, mean, z):
            before = x[0][mean > 0]
            normed = torch.nn.functional.batch_norm(x, mean, torch.ones(5), training=True)
            return before, normed, x[0][mean > 0], z.conj()[x > 50]

    def example():
        return numbered((6, 5)), torch.zeros(5), numbered((6, 5), torch.complex64)

    rewritten = nzpass.rewrite(torch.export.export(Normalising(), example())).module()
    assert_same(rewritten(*example()), Normalising()(*example()))
