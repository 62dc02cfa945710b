"""The layout passes: real values on threads, and plans and errors on a fake process group."""

import contextlib
import functools
import math
import re
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, placement_types
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.common_distributed import spawn_threads_and_init_comms
from torch.utils._pytree import tree_leaves

import nzpass
from nzpass.backend import Backend
from nzpass.capture.frame import FrameCompiler
from nzpass.config import Options
from nzpass.passes.context import Context
from tests import ragged_ranks
from tests.harness import numbered, quick, random_mask, without_code_generation
from tests.sharded import as_one_node, compare, distribute, fake_mesh, traced

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor needs torch 2.13")

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def assign(x, mask, rows):
    x, value = x.clone(), (x * x).sum()
    x.__setitem__(mask, -1.0)
    x.__setitem__(rows, value)
    return x


def scatter(x, mask, rows):
    out = x.masked_scatter(mask, x * 2).index_put((rows,), x[0, 0], accumulate=True)
    x = x.clone()
    x.masked_scatter_(rows[..., None], out)
    x.index_put_((mask,), out.sum())
    return x, out


def counts(x, mask, rows):
    bins = x.detach().long().sum((1, 2))
    return (
        *(x.detach().unique(return_inverse=True), mask.unique_consecutive(return_counts=True)),
        *(x.count_nonzero(), rows.nonzero_static(size=3), torch.bincount(bins, bins * 0.5, 200)),
        x.repeat_interleave(rows.long().sum(1), 0),
    )


PROGRAMS = [
    lambda x, mask, rows: (x.nonzero(), torch.where(mask), rows.argwhere(), x[mask]),
    lambda x, mask, rows: (x[rows], x.masked_select(mask), x.masked_select(rows[..., None])),
    lambda x, mask, rows: (x[mask].sum(), x[rows].sum(), x[rows].mean(), x[:, 1:3], x[..., :2]),
    lambda x, mask, rows: (x.permute(2, 0, 1)[:, rows], torch.isin(x, x[:1]), x[rows, 1:]),
    lambda x, mask, rows: (x[rows].softmax(1).sum(0), (x[mask] * x[mask]).sum(), x[rows].mT),
    assign,
    scatter,
    counts,
]


@st.composite
def cases(draw):
    mesh = draw(st.sampled_from([(2,), (3,), (5,), (2, 2), (3, 2), (2, 1, 2)]))
    shape = draw(st.tuples(*[st.sampled_from([1, 2, 3, 5, 9])] * 2, st.sampled_from([2, 7, 300])))

    def placements(ndim, *more):
        return [draw(st.sampled_from([*map(Shard, range(ndim)), R, *more])) for _ in mesh]

    layouts = [placements(3, Partial()), placements(3), placements(2)]
    return mesh, shape, layouts, draw(st.sampled_from([0.4, 0, 1, 0.05]))


def agree_with_one_device(program, case):
    mesh_shape, shape, layouts, density = case
    x = (numbered(shape) * random_mask(shape, 0.7)).requires_grad_()
    pairs = list(
        zip((x, random_mask(shape, density), random_mask(shape[:2], density)), layouts, strict=True)
    )

    traced_by_all = threading.Barrier(math.prod(mesh_shape), timeout=120)

    @spawn_threads_and_init_comms(world_size=math.prod(mesh_shape), timeout=300)
    def on_each_rank(_):
        mesh = init_device_mesh("cpu", mesh_shape)
        inputs = [distribute(tensor, mesh, placements) for tensor, placements in pairs]
        results = []
        for mode in ("auto", "replicate"):
            traced_by_all.wait()
            with torch._dynamo.convert_frame.compile_lock:  # tracing is not thread-safe
                rewritten = nzpass.rewrite(traced(program, *inputs), options={"sharding": mode})
            traced_by_all.wait()
            with torch.autograd.set_multithreading_enabled(False):
                results.append(
                    tree_leaves(
                        compare(
                            rewritten,
                            program,
                            mesh,
                            *pairs,
                            ours_alone=program not in (assign, scatter),
                        )
                    )
                )
        # Outside a compile, DTensor's own softmax may place its result by the number of rows.
        first = int(program is PROGRAMS[4])
        auto, replicate = ([t.placements for t in each[first:]] for each in results)
        assert auto == replicate

    try:
        on_each_rank(None)
    finally:
        torch.distributed.tensor._redistribute.clear_redistribute_planner_cache()
        torch.distributed.tensor._redistribute._gen_transform_infos.cache_clear()
        _clear_sharding_prop_cache()


@pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", quick([0, 1, 5], range(len(PROGRAMS))))
def test_property_any_mesh_placement_and_shape(number, examples):
    @settings(max_examples=examples, phases=["generate"])
    @given(cases())
    def agrees(case):
        agree_with_one_device(PROGRAMS[number], case)

    agrees()


def test_a_call_that_dtensor_cannot_trace_after_a_graph_break():
    def program(x, index, mask):
        x, index = x[mask], index[mask]
        torch._dynamo.graph_break()
        return x.gather(1, index)

    fast, x, index = nzpass.compile(program), numbered((6, 4)), torch.arange(6)[:, None] % 4
    with fake_mesh(2) as mesh, without_code_generation():
        for count in 3, 5, 4:
            given = x, index, torch.arange(6) < count
            got = fast(*(distribute(each, mesh, [R]) for each in given))
            torch.testing.assert_close(got.to_local(), program(*given))


def test_a_wrong_argument_is_not_blamed_on_a_dynamic_size():
    report = nzpass.Report()
    fast = torch.compile(lambda x: x.flip("rows"), backend=Backend(report), dynamic=True)
    with fake_mesh(2) as mesh, pytest.raises((TypeError, RuntimeError), match="flip"):
        fast(sharded(mesh, (6, 4), [R]))
    assert "dynamic size" not in str(report)


def agree_on_one_rank(lines, counts, placement=R):
    """`k` is a selection of each count of rows. The graph is whole, and raises where eager does."""
    program, (h, y, w) = ragged_ranks.program_of(*lines), ragged_ranks.batch(0)
    fast = nzpass.compile(program, fullgraph=True)
    with fake_mesh(1) as mesh, without_code_generation(), as_one_node():
        for count in counts:
            labels = y.abs().masked_fill(torch.arange(y.numel()).view_as(y) >= count, -1)
            pairs = (h, [placement]), (labels, [R]), (w, [R])
            if ragged_ranks.outcome(functools.partial(program, h, labels, w)):
                with pytest.raises((RuntimeError, IndexError)):
                    fast(*(distribute(tensor, mesh, layout) for tensor, layout in pairs))
            else:
                compare(fast, program, mesh, *pairs, ours_alone=False)


# DTensor cannot trace its derivative, so every call with a count is traced again on replicas.
ON_REPLICAS = "h[m].flip(0)[:, y[0, :2]]"


@pytest.mark.parametrize(
    "use",
    [
        "k[k[:, 0].topk(2).indices]",
        "k[len(k) // 2, y[0, :2]]",
        "k.max(0).values",
        "k[1] * 2",
        "k.select_scatter(w[0], 0, 1)",
        "k.detach().as_strided([2], [3], 2) * 2",
        "k.index_add(1, y[0, :2], w[:1, :2])",
    ],
)
def test_a_call_whose_count_is_checked_runs_on_replicas(use):
    agree_on_one_rank(["k = k.flip(0)", f"return {use}, {ON_REPLICAS}"], counts=(1, 5, 0))


@pytest.mark.parametrize("use", ["k.squeeze()", "k.squeeze_(0)", "torch.squeeze_copy(k, 0)"])
def test_a_squeeze_on_replicas_does_not_keep_a_count_of_one(use):
    lines = ["k = k.flip(0)", f"return {use} * 2, {ON_REPLICAS}"]
    with pytest.raises(RuntimeError) as raised:
        agree_on_one_rank(lines, counts=(5, 0, 1))
    assert not isinstance(raised.value, torch._dynamo.exc.TorchDynamoException)


@pytest.mark.parametrize("view", ["k.T", "k[0]", "k.unsqueeze(0)"])
def test_a_write_to_a_view_reaches_a_selection_whose_other_calls_run_on_replicas(view):
    agree_on_one_rank([f"{view}.mul_(2)", f"return k * 2, {ON_REPLICAS}"], [5], Shard(2))


@pytest.mark.parametrize("alias", ["k.double()", "torch.atleast_2d(k)"])
def test_so_does_a_write_beside_a_call_that_returns_its_input(alias):
    agree_on_one_rank([f"v = {alias}", "k.mul_(2)", f"return v * 1, {ON_REPLICAS}"], [5])


def test_a_returned_view_that_dtensor_cannot_trace_runs_on_replicas():
    program = ragged_ranks.program_of("return k.flatten()")
    fast = nzpass.compile(program, fullgraph=True)
    with fake_mesh(2) as mesh, without_code_generation():
        h, y, w = ragged_ranks.batch(0)
        result = fast(distribute(h, mesh, [Shard(2)]), distribute(y, mesh, [R]), w)
    assert result.shape == program(h, y, w).shape


def test_isin_with_a_few_members_that_were_gathered_by_their_last_dimension():
    agree_with_one_device(PROGRAMS[3], ((5,), (3, 3, 2), [[Shard(2)], [Shard(2)], [S1]], 0.05))


def sharded(mesh, shape, placements, dtype=torch.float32):
    return distribute(torch.zeros(shape, dtype=dtype), mesh, placements)


def plan(function, *inputs, sharding="auto"):
    module = traced(function, *inputs)
    context = Context(Options(sharding=sharding))
    nzpass.pipeline.run_passes(module.graph, context, "dynamo")
    names = [getattr(node.target, "__name__", node.target) for node in module.graph.nodes]
    return [[c.bytes for c in site.collectives] for site in context.report.sites], names


def test_bytes_of_each_plan():
    with fake_mesh(4) as mesh:
        x, n = sharded(mesh, (64, 64), [S0]), 64 * 64
        assert plan(lambda x: x.nonzero(), x)[0] == [[3 * n // 4 // 8]]
        assert plan(lambda x: x.nonzero(), x, sharding="replicate")[0] == [[3 * n]]
        assert plan(lambda x: x[x > 0], x)[0] == [[3 * 8, 3 * n // 2]]
        assert plan(lambda x: x[x > 0].sum(), x)[0] == [[6]]
        assert plan(lambda x, tests: torch.isin(x, tests), x, sharded(mesh, [8], [S0]))[0] == [
            [3 * 8]
        ]
        assert plan(lambda x: x.__setitem__(x > 0, 0.0), x)[0] == [[]]


def test_a_slice_gathers_only_what_it_cuts():
    with fake_mesh(2, 2) as mesh:
        x = sharded(mesh, (9, 8), [S0, S1])
        assert plan(lambda x: (x[0:9], x[:, :-1], x[:8]), x)[0] == [[], [5 * 4 * 4], [5 * 4 * 4]]
        assert nzpass.rewrite(traced(lambda x: x[:, :-1], x))(x).placements == (S0, R)


def test_a_value_is_redistributed_once_unless_it_is_mutated():
    def reads(x):
        return x.nonzero(), x.argwhere(), x[:2]

    def mutates(x):
        return x.nonzero(), x.add_(1), x.nonzero()

    with fake_mesh(2) as mesh:
        for function, times in ((reads, 1), (mutates, 2)):
            _, names = plan(function, sharded(mesh, (8, 8), [S0]), sharding="replicate")
            assert names.count("redistribute") == times


def test_every_rank_of_a_large_mesh_takes_the_same_plan():
    plans = []
    for rank in (0, 1023):
        with fake_mesh(32, 32, rank=rank) as mesh:
            plans.append(
                plan(lambda x: (x.nonzero(), x[x > 0]), sharded(mesh, (1000, 999), [S0, S1]))
            )
    assert plans[0] == plans[1]


def test_explain_shows_layouts_and_collectives():
    def model(x):
        return x[x > 0].sum(), x.nonzero()

    with fake_mesh(2) as mesh:
        report = nzpass.explain(model)(sharded(mesh, (64, 64), [S0]))
    assert [(site.op, site.action) for site in report.sites] == [
        ("index", "removed"),
        ("nonzero", "lowered"),
    ]
    assert report.sites[1].layouts == {"input": "(dp: S0)", "result": "(dp: R)"}
    assert "all_gather of the bitmap of the input over mesh axis 'dp': 256 bytes" in str(report)
    assert "cpp_nzpass_scan" in report.code and "cpp_nzpass_coordinates" in report.code


def test_the_other_operations_compile_to_kernels():
    with fake_mesh(2) as mesh:
        x, mask = sharded(mesh, (4, 4, 2), [S0]), sharded(mesh, (4, 4, 2), [R], torch.bool)
        rows = sharded(mesh, (4, 4), [R], torch.bool)
        x = x.redistribute(placements=[R]).fill_(1)  # a fake collective gives no values
        report = nzpass.explain(lambda *a: (counts(*a), scatter(*a)), fullgraph=True)(x, mask, rows)
        with pytest.raises(nzpass.LayoutError, match="unique needs dimension 0"):
            plan(lambda x: x.unique(), sharded(mesh, [8], [S0]), sharding="forbid")
    assert all(site.layouts and site.action == "lowered" for site in report.sites)
    assert all(f"nzpass_{k}" in report.code for k in ("sort", "repeat", "histogram", "expand"))


def test_rewrite_takes_dynamos_graph_and_leaves_it_unchanged():
    graphs = []
    with fake_mesh(2) as mesh:
        x, tests = sharded(mesh, (8, 8), [S0]), sharded(mesh, [4], [S0])
        capture = torch.compile(
            lambda x, t: torch.isin(x[:4], t), backend=lambda gm, _: graphs.append(gm) or gm
        )
        capture(x, tests)
        before = graphs[0].code
        assert nzpass.rewrite(graphs[0]).code.count("redistribute(") == 2
        assert graphs[0].code == before
        with pytest.raises(nzpass.LayoutError, match="slice"):
            nzpass.rewrite(graphs[0], options={"sharding": "forbid"})


def test_errors_name_the_cause_and_the_users_line(monkeypatch):
    def select(x, mask):
        return x[mask]

    def refused(error, words, x, mask, **options):
        torch._dynamo.reset()
        with pytest.raises(error, match=rf"(?s){words}.*return x\[mask\]"):
            nzpass.compile(select, options=options)(x, mask)

    with fake_mesh(2, 2) as mesh:
        x, mask = sharded(mesh, (8, 8), [R, S1]), sharded(mesh, (8, 8), [R, R], torch.bool)
        refused(nzpass.LayoutError, "index needs dimension 1.*'tp'", x, mask, sharding="forbid")
        refused(nzpass.LayoutError, "mask, which is a plain tensor", x, mask.to_local())
        refused(nzpass.LayoutError, "input, which is a plain tensor", torch.zeros(8, 8), mask)
        refused(IndexError, "shape of the mask", x, sharded(mesh, [7], [R, R], torch.bool))
        other = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
        refused(
            nzpass.LayoutError, "different meshes", x, sharded(other, (8, 8), [R, R], torch.bool)
        )
        monkeypatch.setattr("nzpass._torch.dtensors.SUPPORTED", False)
        refused(nzpass.UnsupportedError, "torch 2.13 or later", x, mask)


def all_to_all(input, gather_dim, shard_dim, mesh, mesh_dim):
    """What DTensor does on a GPU. On the CPU, it gathers instead."""
    group = mesh.get_group(mesh_dim).group_name
    return torch.ops._dtensor.shard_dim_alltoall(input, gather_dim, shard_dim, group)


def collectives_of(program, pairs, rank, monkeypatch, world=4, generated=False):
    """Those of the forward and of any backward, in the order in which they would be issued."""
    found = []

    def note(graph):
        sent = (
            n for n in graph.nodes if re.match(r"_c10d_functional.(?!wait)|_dtensor", str(n.target))
        )
        found.append([(str(n.target), n.meta["val"].dtype) for n in sent])

    def compile_only(module, inputs, **given):
        compile_graph(module, inputs, **given | {"report": (report := nzpass.Report())})
        if generated:
            halves = report.code.split("def call(")[1:]
            found.extend(
                re.findall(r"= torch.ops._(?:c10d_functional|dtensor).\w+", h) for h in halves
            )
        raise InterruptedError  # a fake collective gives no counts

    compiling = contextlib.nullcontext() if generated else without_code_generation(note)
    with fake_mesh(world, rank=rank) as mesh, compiling, monkeypatch.context() as patch:
        compile_graph = nzpass.pipeline.compile_graph
        patch.setattr(nzpass.pipeline, "compile_graph", compile_only)
        patch.setattr(placement_types, "shard_dim_alltoall", all_to_all)
        patch.setattr(FrameCompiler, "_after", next_plan)
        torch._dynamo.reset()
        with as_one_node(), pytest.raises(Exception, match="InterruptedError"):
            nzpass.compile(program, fullgraph=True)(*(distribute(t, mesh, p) for t, p in pairs))
    return found


def next_plan(compiler, error, tracer, after=FrameCompiler._after):
    return None if "InterruptedError" in str(error) else after(compiler, error, tracer)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_rank_with_an_empty_shard_keeps_its_all_to_all(monkeypatch, tracked):
    def program(x, z):
        return z[x.redistribute(placements=[S1]) > 0].sum(), (z * 2).redistribute(placements=[S0])

    pairs = [(numbered((8, 3)), [S0]), (numbered((8, 3)).requires_grad_(tracked), [S1])]
    first, last = (collectives_of(program, pairs, r, monkeypatch, generated=True) for r in (0, 3))
    assert first == last and len(first) == 1 + tracked
    assert all(any("alltoall" in name for name in half) for half in first)


RAGGED = {
    **{line: (line, "return k.square().sum(0)") for line in ragged_ranks.ROW_WISE},
    **{line: (f"return {line}",) for line in (*ragged_ranks.REDUCTIONS, *ragged_ranks.GATHERING)},
    **{line: (f"return {line}",) for line in ragged_ranks.RANKINGS},
    **{line: (line, "return out") for line in ragged_ranks.WRITES},
    "several": (
        "k = F.layer_norm(k, (4,), w[0], w[1])",
        "out = h.clone(); out[m] = k",
        "return out, k.max(0), k.min(0), k.prod()",
    ),
}


@pytest.mark.parametrize("name", quick(["several", 2], [*RAGGED, *range(len(PROGRAMS))]))
def test_every_rank_issues_the_same_collectives_in_each_half(name, monkeypatch):
    """The operands are sharded along different dimensions, each shorter than the mesh."""
    if name in RAGGED:
        program, tensors = ragged_ranks.program_of(*RAGGED[name]), ragged_ranks.batch(0, (3, 2))
        pairs = list(zip(tensors, [[S0], [S1], [R]], strict=True))
    else:
        program, x = PROGRAMS[name], numbered((3, 2, 2)).requires_grad_()
        pairs = [(x, [S0]), (x.detach() > 9, [S1]), (x.detach()[..., 0] > 9, [S1])]
    first, *others = (collectives_of(program, pairs, rank, monkeypatch) for rank in (0, 2, 3))
    assert others == [first, first] and first[0]


def test_explain_says_what_is_ragged_and_why_it_is_gathered():
    def model(x):
        kept = x[x[:, 0] > 0].relu()
        return kept.cumsum(0)

    with fake_mesh(2) as mesh:
        report = nzpass.passes.plan_redistributes(traced(model, sharded(mesh, (8, 8), [S0])))
    assert report.sites[0].layouts["rows"] == "ragged over dp"
    assert "relu runs on each rank's own rows" in str(report)
    assert "the result of relu is gathered: cumsum" in str(report)
