"""Ragged selections on real processes, against one device.

torchrun --standalone --nproc-per-node 2 -m tests.ragged_ranks [--no-codegen] CHECK...
"""

import contextlib
import datetime
import random
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves

import nzpass
from benchmarks.sharded import WORKS, sample, stepping, traffic
from nzpass.backend import Backend
from nzpass.graph.limits import DTYPES
from tests.chains import everything_is_costly, moves
from tests.harness import without_code_generation
from tests.programs import function_of
from tests.sharded import as_one_node, compare, distribute

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)

# Each follows `m = y >= 0; k = h[m]`, where h is [batch, length, 4] and w is [4, 4].
ROW_WISE = [
    "k = F.gelu(k @ w + w[0])",
    "k = F.layer_norm(k, (4,), w[0], w[1]) * k",
    "k = k.softmax(-1) + k.cumsum(1) - k.amax(1, keepdim=True)",
    "k = torch.cat([k[:, 2:], k[:, :2] * y[m][:, None]], 1)",
    "k = k.view(k.shape[0], 2, 2).transpose(1, 2).reshape(-1, 4)",
    "k = (k - k.mean(0)) * k.mean().expand_as(k)",
    "k = k * w[y[m]] + F.embedding(y[m], w) + k.gather(1, y[m][:, None])",
    "a, b = k.chunk(2, 1); k = torch.stack([b, a], 2).flatten(1)",
    "k = k * 2; k += 1; k.relu_()",
    "k = k / (len(k) + 1) * torch.isin(y[m], w[0].detach().long())[:, None]",
    "k = (k.T * w[0][:, None]).T.log_softmax(0)",
]
REDUCTIONS = [
    "F.cross_entropy(k, y[y >= 0]), F.cross_entropy(k, y[m], w[0].detach().abs(), ignore_index=1)",
    "F.mse_loss(k, h[m] * 2), F.smooth_l1_loss(k, h[m], reduction='sum'), k.sum(0), k.numel()",
    "F.binary_cross_entropy_with_logits(k[:, 0], (y[m] > 0).double()), F.one_hot(y[m], 4).sum(0)",
    "F.cross_entropy(k, y[m], label_smoothing=0.1)",
    "F.cross_entropy(k, y[m], w[0].detach().abs(), label_smoothing=0.1)",
    "k.max(), k.amin(0), k.max(0).values, k.argmin(), k.min(0, keepdim=True).indices",
    "k.var(), k.std(0, correction=0), k.logsumexp(0), k.norm(), k.norm(1, 0), k.T @ k",
    "k.sigmoid().prod(), (k > 0).any(), (k > -1).all(0), k.count_nonzero(), k.nanmean()",
    "torch.bincount(y[m], minlength=2), y[m].unique(return_counts=True), (y + 1).unique()",
]
RANKINGS = [
    "k[:, 0].topk(2), k.topk(2, 0, largest=False), k.flatten().topk(5).values.mean()",
    "k[:, 1].kthvalue(2), k.kthvalue(1, 0, keepdim=True), k.median(0)",
    "k.median(), k.T.median(), k.round().median(), y[m].median(0), k.float().log().median(0)[1]",
    "k[:, :0].median()",
    "k.quantile(0.3), k[:, 0].float().quantile(0.9, interpolation='nearest')",
    "k.quantile(w[0].detach().sigmoid()), k.round().quantile(0.5)",
    "k[k[:, 0].topk(2).indices], y[m][k[:, 1].topk(1)[1]], k.gather(0, k.topk(2, 0).indices)",
    "k[:, 0].topk(min(3, len(k))).values.sum()",
]
WRITES = ["out = h * 3; out[m] = k", "out = h.clone(); out[y >= 0] += k"]
GATHERING = [
    "k",
    "k.flatten(), k.sum()",
    "k.cumsum(0), k[1:], k.flip(0)",
    "k[k[:, 0] > 0], k[k > 0].sum()",
    "k[:, None, 0] - k[None, :, 1]",
    "k * torch.ones_like(k).cumsum(0)",
    "h[m.flip(1)] + k",
    "h[m.flip(1)] + k.cumsum(0), torch.stack([h[m.flip(0)].flip(0), k])",
    "h[m.flip(1)].flip(0).T @ k",
]


def mesh_of_all():
    shape = {2: (2,), 4: (2, 2)}[dist.get_world_size()] if "--line" not in sys.argv else (-1,)
    shape = tuple(dist.get_world_size() if n < 0 else n for n in shape)
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def program_of(*lines):
    return function_of("ragged", "h, y, w", ["m = y >= 0", "k = h[m]", *lines])


def batch(seed, shape=(3, 5), keep="some"):
    draw = torch.Generator().manual_seed(seed)
    h, w = (torch.randn(s, generator=draw, dtype=torch.float64) for s in ((*shape, 4), (4, 4)))
    y = torch.randint(-3, 4, shape, generator=draw)
    y[0, :2] = torch.tensor([2, 0])[: shape[1]]
    if keep != "some":
        y.view(-1)[2 * (keep == "first") :] = -1
    return h.requires_grad_(), y, w.requires_grad_()


def outcome(call):
    try:
        call()
    except (RuntimeError, IndexError) as error:
        return error
    return None


def agrees(program, mesh, layouts, shape=(3, 5), fullgraph=True):
    """With some rows on every rank, all on the first, and none. Gives the report."""
    torch._dynamo.reset()
    report = nzpass.Report()
    fast = torch.compile(program, backend=Backend(report), fullgraph=fullgraph)
    for seed, keep in enumerate(["some", "first", "none"]):
        pairs = list(zip(batch(seed, shape, keep), layouts, strict=True))
        try:
            if outcome(lambda: program(*(t for t, _ in pairs))):  # noqa: B023
                assert outcome(lambda: fast(*(distribute(t, mesh, p) for t, p in pairs)))  # noqa: B023
            else:
                compare(fast, program, mesh, *pairs, ours_alone=False, gradients=keep != "none")
        except Exception as error:
            raise AssertionError(f"{program.source}{layouts} {shape} {keep}\n{report}") from error
    return report


def gathers(report):
    return [d.reason for d in report.decisions if "is gathered" in d.reason]


def catalogue(mesh):
    rows, whole = [S0] * mesh.ndim, [R] * mesh.ndim
    programs = [
        *(program_of(line, "return k.square().sum(0)") for line in ROW_WISE),
        *(program_of(f"return {line}") for line in REDUCTIONS),
        *(program_of(line, "return out") for line in WRITES),
    ]
    for program in programs:
        report = agrees(program, mesh, [rows, rows, whole])
        assert not gathers(report), f"{program.source}{gathers(report)}"
    # DTensor leaves this product Partial, since the weight's columns are sharded.
    agrees(program_of("return (k @ w).sigmoid().prod()"), mesh, [rows, rows, [S1] * mesh.ndim])
    for line in GATHERING:
        assert gathers(agrees(program_of(f"return {line}"), mesh, [rows, rows, whole]))


def rankings(mesh):
    """With one run on each rank, and with one for each sequence."""
    for line in RANKINGS:
        for rows in ([S0] * mesh.ndim, [S1, S0][: mesh.ndim]):
            report = agrees(program_of(f"return {line}"), mesh, [rows, rows, [R] * mesh.ndim])
            assert not gathers(report), f"{line}\n{gathers(report)}"


def ranked(mesh):
    """What CI runs of them."""
    rows = [S1] * mesh.ndim
    program = program_of("return k[k[:, 0].topk(2).indices], k.quantile(0.3), y[m].median(0)")
    assert not gathers(agrees(program, mesh, [rows, rows, [R] * mesh.ndim]))


def generated(mesh, seeds=range(30)):
    for seed in seeds:
        draw = random.Random(seed)
        lines = draw.sample(ROW_WISE, draw.randint(0, 2))
        last = draw.choice([*REDUCTIONS, *RANKINGS, *WRITES, *GATHERING, "k.sum(), k.mean()"])
        # These lines make equal values, among which eager leaves the order open.
        if re.search("relu|isin", str(lines)) and re.search("topk|kthvalue|quantile", last):
            lines.append("k = k + h[m] / 64")
        lines += [last, "return out"] if last in WRITES else [f"return {last}"]
        choices = [S0, S0, S1, S1, S2, R, Partial()], [S0, S1, R], [R, R, S0, S1]
        layouts = [[draw.choice(each) for _ in range(mesh.ndim)] for each in choices]
        shape = draw.choice([(3, 5), (1, 2), (4, 4), (7, 3)])
        # With a count, DTensor cannot trace every op on sharded columns, nor prod's backward.
        whole = S2 not in layouts[0] and "prod" not in last
        agrees(program_of(*lines), mesh, layouts, shape, fullgraph=whole)


def gathered_columns(mesh):
    """DTensor cannot trace a gather that it shards along both mesh axes."""
    program = program_of(ROW_WISE[0], ROW_WISE[6], "return k")
    assert not agrees(program, mesh, [[S2, S0], [S0, S1], [S1, S0]], (1, 2)).blockers


def training(mesh):
    """What CI compiles with Inductor."""
    rows, whole = [S1] * mesh.ndim, [R] * mesh.ndim
    agrees(program_of("return k.topk(2, 0), k.median()"), mesh, [rows, rows, whole])
    lines = ROW_WISE[0], WRITES[0], "return out, F.cross_entropy(k, y[y >= 0]), k.max(), k[:, 0]"
    report = agrees(program_of(*lines), mesh, [rows, rows, whole])
    (reason,) = gathers(report)
    assert reason.startswith("the result of getitem is gathered: it leaves the graph")


def upstream(mesh):
    """A selection that has moved before the products is ragged too."""
    rows, whole = [S0] * mesh.ndim, [R] * mesh.ndim
    start = "out = h + F.layer_norm(F.gelu(F.linear(h, w, w[0])), (4,)) @ w"
    for use in (
        "out[y >= 0].square().sum(0)",
        "F.cross_entropy(out.view(-1, 4), y.clamp(min=-1).view(-1), ignore_index=-1)",
        "F.nll_loss(out.mT, y.clamp(min=-1), ignore_index=-1, reduction='none')",
        "torch.where(y[..., None] >= 0, out, 0.5)",
    ):
        program = function_of("upstream", "h, y, w", [start, f"return {use}"])
        with everything_is_costly():
            report = agrees(program, mesh, [rows, rows, whole], (4, 5))
            assert moves(report) and not gathers(report), report
    with everything_is_costly():
        report = agrees(program, mesh, [rows, rows, [S0] * mesh.ndim], (4, 5))
    assert not moves(report) and "a weight or a column is sharded" in str(report), report


def several_results(mesh):
    """The root is NaN, `w` feeds only that, and the last result is computed from the first."""

    def selecting(h, y, w):
        hidden = h.tanh()
        return hidden, (h[y >= 0] @ w).sqrt().sum(), hidden[y >= 0].square().mean()

    def dense(h, y, w):
        hidden = h.tanh()
        return hidden, (h @ w).sqrt().sum(), hidden.square().mean()

    def gradients(function, h, y, w):
        hidden, _, loss = function(h, y, w)
        return torch.autograd.grad(loss, [h, hidden, w], allow_unused=True)

    layouts = [[S0] * mesh.ndim] * 2 + [[R] * mesh.ndim]
    for function in (selecting, dense):
        inputs, report = batch(0, (4, 5)), nzpass.Report()
        sharded = [distribute(t, mesh, p) for t, p in zip(inputs, layouts, strict=True)]
        *got, unused = gradients(torch.compile(function, backend=Backend(report)), *sharded)
        wanted = gradients(function, *inputs)
        torch.testing.assert_close((*(each.full_tensor() for each in got), unused), wanted)
        assert {site.action for site in report.sites} <= {"fallback"} and not gathers(report)
    with pytest.raises(nzpass.UnsupportedError, match="detach all but the loss"):
        nzpass.compile(selecting, options={"strict": True})(*sharded)
    rows, whole = layouts[1:]
    for line in (REDUCTIONS[1], REDUCTIONS[5], GATHERING[3]):
        agrees(program_of(ROW_WISE[0], f"return {line}"), mesh, [rows, rows, whole])


def writes(mesh):
    def assign(x, mask, values):
        out = x * 2
        out[mask] = values
        return out

    def scatter(x, mask, values):
        return (x * 2).masked_scatter_(mask[..., None], values)

    def summed(x, mask, values):
        return x.masked_scatter(mask[..., None], values).square().sum(0) + 1

    x, y, w = batch(0)
    values = torch.randn(int((y >= 0).sum()), 4, dtype=x.dtype, requires_grad=True)
    for sharded, given in ((S0, R), (S1, S0), (S2, S1)):
        at, to = [sharded, S0][: mesh.ndim], [given] * mesh.ndim
        for function, each in [
            *((f, values) for f in (assign, scatter, summed)),
            (assign, w[0].detach()),
        ]:
            torch._dynamo.reset()
            report = nzpass.Report()
            fast = torch.compile(function, backend=Backend(report), fullgraph=True)
            pairs = (
                (x, at),
                (y >= 0, [S0] * mesh.ndim),
                (each, to if each is values else [R] * len(to)),
            )
            compare(fast, function, mesh, *pairs, ours_alone=False)
            assert "of the input" not in str(report)
            if each is values:
                more = (x, at), (y > -9, pairs[1][1]), pairs[2]
                with pytest.raises(RuntimeError, match=r"(?s)mask.*ragged_ranks"):
                    fast(*(distribute(t, mesh, p) for t, p in more))


def errors(mesh):
    """Only the last rank has the bad label."""
    h, y, _ = batch(0, (4, 4))
    rows = [S0] * mesh.ndim
    for label, words, function in (
        (9, "out of bounds", lambda h, y: F.cross_entropy(h[y >= 0], y[y >= 0])),
        (-9, "non-negative", lambda h, y: torch.bincount(y[y != -1])),
    ):
        labels = y.clamp(min=-1).index_put((torch.tensor(3), torch.tensor(3)), torch.tensor(label))
        with pytest.raises(RuntimeError, match=words):
            nzpass.compile(function)(distribute(h, mesh, rows), distribute(labels, mesh, rows))
        dist.barrier()


def lengths(mesh):
    """The first rank's shard is the same for 9 rows and 10."""
    rows = [S0] * mesh.ndim

    def masked(x):
        return x[x[:, 0] > 0].exp().mean(0), x[x > 0], x.nonzero()

    for function in (
        lambda x: torch.isin(x, 1.0),
        lambda x: x[:, None, 1],
        lambda x: x[2:],
        masked,
    ):
        for dynamic in (None, True, False) if function is not masked else (None, True):
            torch._dynamo.reset()
            report = nzpass.Report()
            fast = torch.compile(function, backend=Backend(report), dynamic=dynamic)
            for length in (9, 10, 9) if dynamic is False else (9, 10, *range(21, 45, 2), 46, 48):
                x = torch.randint(3, (length, 4)).double().requires_grad_(function is masked)
                result = compare(fast, function, mesh, (x, rows), ours_alone=False)
                assert tree_leaves(result)[0].shape == tree_leaves(function(x))[0].shape
            assert report.graphs <= 7, (function, dynamic, report.graphs)


def short_lengths(mesh):
    """A shard of one row makes a dynamic length constant, on that rank alone."""

    def function(x):
        return x * 2, x[x > 0].sum()

    fast = nzpass.compile(function)
    for length in (9, 2, 3, 1):
        x = torch.randn(length)
        assert compare(fast, function, mesh, (x, [S0] * mesh.ndim))[0].shape == x.shape


def dropout(mesh):
    """The ranks drop other values, and their generators stay alike."""

    def function(x, mask):
        out = x.clone()
        out[mask] = F.dropout(x[mask], 0.25)
        return out

    mask, rows = torch.arange(4000) < 3000, [S0] * mesh.ndim
    inputs = (distribute(t, mesh, rows) for t in (torch.ones(4000, 16), mask))
    kept = (nzpass.compile(function)(*inputs).full_tensor() > 0).float()
    pairs = [
        (kept[:1000], kept[2000:3000]),
        (kept[:1000], kept[1:1001]),
        (kept[:3000, 1:], kept[:3000, :-1]),
    ]
    assert abs(kept[:3000].mean() - 0.75) < 0.01
    assert all(abs((a * b).mean() - 0.75**2) < 0.015 for a, b in pairs)
    draws = DTensor.from_local(torch.rand(1), mesh, rows).full_tensor()
    assert (draws == draws[0]).all()


def control_flow(mesh):
    def looping(x):
        while len(x[x > 1]) > 0:
            x = x / 2
            x[x < 0.1] = 0.0
        return x

    def broken(x):
        total = 0
        for limit in (1, 2, 3):
            kept = x[x > limit]
            torch._dynamo.graph_break()
            total = total + kept[kept < 7].sum() + x.nonzero().sum()
        return total

    def resumed(x):
        kept = x[x > 2]
        torch._dynamo.graph_break()
        return kept.mean(), x[x < 2]

    for function in (looping, broken, resumed):
        x = torch.arange(10.0).view(5, 2)
        compare(nzpass.compile(function), function, mesh, (x, [S0] * mesh.ndim))


def dtypes(mesh):
    for dtype in (each for each in DTYPES if each != torch.complex32):
        for mode in ("auto", "replicate"):
            torch._dynamo.reset()
            x = (torch.arange(15) % 4).view(5, 3).to(dtype)

            def select(x):
                return x[x != 0], x[x != 0].sum(), x.nonzero()

            fast = nzpass.compile(select, options={"sharding": mode})
            for got, want in zip(
                fast(distribute(x, mesh, [S0] * mesh.ndim)), select(x), strict=True
            ):
                torch.testing.assert_close(got.to_local(), want)


def strided(mesh):
    def select(x):
        y = x * 1
        y[x > 0.5] = 0.0
        return x[x > 0], x.nonzero(), x[x[:, 0] > 0].var(0), y, torch.isin(x, 0.0), x[1:]

    for length in (8, 7, 3):
        torch._dynamo.reset()
        x, (dp, tp) = torch.randn(length, 3), mesh.get_coordinate()
        local = x.split(-(-length // 2))[tp]  # as FSDP2 cuts a tensor-parallel weight
        local = (*local.chunk(2), local[:0])[dp]
        placements, shape = [_StridedShard(0, split_factor=2), S0], x.shape
        weight = DTensor.from_local(local, mesh, placements, shape=shape, stride=x.stride())
        for got, want in zip(nzpass.compile(select)(weight), select(x), strict=True):
            torch.testing.assert_close(got.full_tensor(), want, equal_nan=True)


def flattened(mesh):
    """A sharded sequence, once it is flattened, has several blocks on each rank."""

    def select(h, y):
        return h.view(-1, 4)[y.view(-1) >= 0]

    h, y, _ = batch(0, (3, 4))
    layout = [S1, R][: mesh.ndim]
    compare(nzpass.compile(select), select, mesh, (h, layout), (y, layout), ours_alone=False)


def bytes_sent(mesh):
    for name, function in WORKS.items():
        sent = []
        for length in (2001, 20_001):
            torch._dynamo.reset()
            step = stepping(nzpass.compile(function), sample(length, mesh))
            step()
            sent.append(traffic(step)[0])
        if name not in ("h[m], returned", "nonzero"):
            assert 0 < sent[1] == sent[0] < 50_000, (name, sent)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    torch.manual_seed(0)
    torch.set_num_threads(1)
    mesh = mesh_of_all()  # torch fails to partition some graphs whose mesh equals an earlier one
    with without_code_generation() if "--no-codegen" in sys.argv else contextlib.nullcontext():
        for check in (name for name in sys.argv[1:] if not name.startswith("--")):
            with contextlib.nullcontext() if check == "several_results" else as_one_node():
                globals()[check](mesh)
    print(f"rank {dist.get_rank()} is done", flush=True)
    dist.destroy_process_group()
