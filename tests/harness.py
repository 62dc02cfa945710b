"""Compares compiled programs with eager, and proves that the generated kernels ran."""

import contextlib
import dataclasses
import functools
import math
import re
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._decomp import decompositions
from torch._inductor.compile_fx import compile_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map_only

from nzpass._torch.nodes import read_scalar
from nzpass._torch.symbols import asserts_on
from nzpass.backend import Backend
from nzpass.ops.checks import DEVICE_ASSERT
from nzpass.report import Report

REAL_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
DTYPES = [*REAL_DTYPES, torch.complex64, torch.complex128]

ERRORS = (RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError)

# Eager runs of a site, and of nzpass's own ops.
_SITES = (
    *("nonzero", "nonzero_static", "count_nonzero", "masked_select", "index", "_index_put_impl_"),
    *("masked_scatter_", "isin", "_unique2", "unique_consecutive", "repeat_interleave", "bincount"),
)
_ALWAYS_EAGER = ("_broadcast_indices", "_attention", "_eager", "_eager_backward")
_ALWAYS_EAGER += ("segment_cumsum", "grouped_mm", "grouped_outer")
EAGER_OPS = {
    *(f"aten::{op}" for op in _SITES),
    *(f"nzpass::{op}" for op in torch.ops.nzpass if op not in _ALWAYS_EAGER),
}


def quick(in_ci, every):
    """Parameters for a test: `in_ci`, and then as slow ones those of `every` that it lacks."""
    return [*in_ci, *(pytest.param(p, marks=pytest.mark.slow) for p in every if p not in in_ci)]


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    device: str
    options: dict

    def __str__(self):
        return self.name

    def compile(self, function, options=None, **arguments):
        return Checked(function, self.device, {**self.options, **(options or {})}, arguments)


CPP = Target("cpp", "cpu", {"kernels": "cpp"})
EMULATED = Target("emulated", "cpu", {})  # the fixtures that give it start the emulation
CUDA = Target("cuda", "cuda", {})
TARGETS = [
    CPP,
    Target("portable", "cpu", {"kernels": "portable"}),
    EMULATED,
    pytest.param(CUDA, marks=pytest.mark.gpu),
    pytest.param(Target("cuda-portable", "cuda", {"kernels": "portable"}), marks=pytest.mark.gpu),
]


def _checker(sizes):
    """Inductor asserts what the shape environment holds of counts, which a graph may leave out.

    This checks what can be checked once the last of `sizes` is known.
    """
    symbols = [size.expr for size in sizes]
    found = asserts_on(sizes[-1].shape_env, symbols[-1])
    conditions = [c for c in found if c.free_symbols <= set(symbols)]

    def check_counts(*counts):
        known = {s: count for s, count in zip(symbols, counts, strict=True) if s.is_Symbol}
        torch._check(not symbols[-1].is_number or counts[-1] == int(symbols[-1]))
        torch._check(all(condition.subs(known) for condition in conditions))

    return check_counts


@contextlib.contextmanager
def without_code_generation(observe=lambda graph: None):
    """Runs the graphs that the passes and the partitioner leave, which is quicker to compile."""

    def interpret(module, inputs, **_):
        observe(module.graph)
        calls, reads = functools.partial(module.graph.find_nodes, op="call_function"), []
        for read in calls(target=read_scalar):
            if isinstance(read.meta["val"], torch.SymInt):
                reads.append(read)
                check = _checker([each.meta["val"].node for each in reads])
                with module.graph.inserting_before(read.next):
                    module.graph.call_function(check, tuple(reads))
        for gather in calls(target=torch.ops.aten._unsafe_masked_index.default):
            gather.target = decompositions._unsafe_masked_index  # ATen's fails for an empty source
        module.recompile()

        def run(*arguments):  # to autograd, no result of Inductor's is a view
            results = module.forward(*arguments)
            return [t.detach() if torch.is_tensor(t) and t._is_view() else t for t in results]

        return make_boxed_func(run)

    def compile_graph(module, inputs, inner_compile, config_patches):
        with torch._inductor.config.patch(config_patches):
            return compile_fx(module, inputs, inner_compile=interpret)

    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch("nzpass._torch.inductor.compile_fx", compile_graph),
    ):
        yield


def ops_run(call):
    with profile(activities=[ProfilerActivity.CPU]) as run:
        call()
    return {event.name for event in run.events()}


def copy_to(device, tensor):
    """A copy with the same strides, offset and gaps."""
    source = tensor.detach()
    whole = source.new_empty(0).set_(source.untyped_storage()).to(device, copy=True)
    same = whole.as_strided(source.shape, source.stride(), source.storage_offset())
    return same.requires_grad_(tensor.requires_grad)


def assert_same(got, want, exact=True, strides=True):
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if strides and isinstance(a, torch.Tensor) and a.numel():
            significant = [d for d in range(a.dim()) if a.shape[d] > 1]
            assert [a.stride(d) for d in significant] == [b.stride(d) for d in significant]


class Checked:
    """A compiled function that checks each call against eager: results, gradients, mutations.

    It differentiates each result alone, and then all together.
    """

    def __init__(self, function, device, options, arguments):
        self.function, self.device, self.report = function, device, Report()
        self.lowered, self.exact = arguments.pop("lowered", True), arguments.pop("exact", True)
        self.strides = arguments.pop("strides", True)
        self.zeros_for_none = arguments.pop("zeros_for_none", False)
        self.compiled = torch.compile(
            function, backend=Backend(self.report), options=options, **arguments
        )

    def _run(self, function, arguments, device=None):
        device = device or self.device
        arguments = tree_map_only(torch.Tensor, lambda t: copy_to(device, t), arguments)
        result = function(*arguments)
        leaves = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
        outputs = [t for t in tree_leaves(result) if getattr(t, "requires_grad", False)]
        gradients = []
        if outputs and leaves:
            weights = [numbered(t.shape, t.dtype).to(t.device) for t in outputs]
            alone = [([t], [w]) for t, w in zip(outputs, weights, strict=True) if len(outputs) > 1]
            settings = {"allow_unused": True, "materialize_grads": self.zeros_for_none}
            gradients = [
                torch.autograd.grad(some, leaves, given, retain_graph=bool(alone), **settings)
                for some, given in [*alone, (outputs, weights)]
            ]
        return result, gradients, arguments

    def __call__(self, *arguments):
        graphs = self.report.graphs
        result, gradients, after = self._run(self.compiled, arguments)
        wanted, wanted_gradients, wanted_after = self._run(self.function, arguments)
        assert_same(result, wanted, self.exact, self.strides)
        assert_same(after, wanted_after, self.exact)
        # A graph in pieces adds up its gradients in another order.
        loose = {"rtol": 1e-4, "atol": 1e-4} if len(gradients) > 1 and not self.exact else {}
        torch.testing.assert_close(gradients, wanted_gradients, equal_nan=True, **loose)

        if self.lowered and self.report.graphs > graphs:
            assert self.report.sites, "nzpass found no site in this function"
            assert all(site.action != "fallback" for site in self.report.sites), self.report
            assert not EAGER_OPS & ops_run(lambda: self._run(self.compiled, arguments))
        assert self.report.compiles or self.report.sites
        return result

    def agrees(self, *arguments):
        """Checks the result, or if eager refuses the arguments, checks and returns the error."""
        try:
            self._run(self.function, arguments, "cpu")
        except ERRORS:
            return self.raises(*arguments)
        self(*arguments)
        return None

    def raises(self, *arguments):
        """The error for arguments that eager refuses. It leaves them as eager does."""
        # On the CPU: on a GPU, some of eager's checks are asserts that end the process.
        wanted = tree_map_only(torch.Tensor, lambda t: copy_to("cpu", t), arguments)
        with pytest.raises(ERRORS) as eager:
            self.function(*wanted)
        given = tree_map_only(torch.Tensor, lambda t: copy_to(self.device, t), arguments)
        with pytest.raises(eager.type) as compiled:
            self.compiled(*given)
        # A compiler's crash is a RuntimeError too.
        assert compiled.type is eager.type, compiled.value
        wanted = arguments if DEVICE_ASSERT in str(compiled.value) else wanted  # it is not replayed
        torch.testing.assert_close(given, wanted, check_device=False, equal_nan=True)
        return compiled.value

    def calls(self, kernel):
        """How many calls of one of our kernels the wrappers hold."""
        return len(
            re.findall(rf"^ +(?:cpp_)?nzpass_{kernel}_\d+[(.[]", self.report.code, re.MULTILINE)
        )


def numbered(shape, dtype=torch.float32):
    """Values that differ from their neighbours in every dtype, and none of them zero."""
    values = (torch.arange(math.prod(shape)) * 7 % 113 + 1).reshape(shape)
    return (values - 1j * values if dtype.is_complex else values).to(dtype)


def random_mask(shape, density):
    return torch.rand(shape) < density


def relaid(tensor, layout):
    """The same values with other strides."""
    if layout == "transposed":
        reverse = list(reversed(range(tensor.dim())))
        return tensor.permute(reverse).contiguous().permute(reverse)
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        wide = tensor.new_ones([2 * size + 1 for size in tensor.shape])
        return wide[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
    if layout == "padded":
        return torch.cat([tensor, tensor.new_ones(*tensor.shape[:-1], 3)], -1)[..., :-3]
    assert layout == "contiguous"
    return tensor
