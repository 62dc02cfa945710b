"""The table against eager on OpInfo's samples, with nothing compiled.

An op that keeps an axis gives the same rows whether it runs before or after a selection along it.
"""

import collections
import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nzpass import ops
from nzpass._torch.nodes import named_arguments
from nzpass.rows import flows
from nzpass.rows.table import TABLE

aten = torch.ops.aten
SAMPLES = 12  # of each OpInfo
NAMES = {rule.name.strip("_") for rule in TABLE.values()} | {
    *("conv2d", "layer_norm", "rms_norm", "nll_loss", "prelu", "logsigmoid", "split"),
    *("getitem", "vector_norm", "to"),
}
# These keep no axis, or have no defined values to compare.
UNCHECKED = {"as_strided", "iota", "dot", "empty", "empty_like", "new_empty", "rand_like"}
UNCHECKED |= {"scalar_tensor", "convolution_backward"}
X, IDS, KEEP = torch.rand(4, 5, 6), torch.tensor([3, 0, 1]), torch.tensor([True, False, True])
NOT_IN_OPINFO = [
    (aten.alias.default, X),
    (aten.contiguous.default, X.mT),
    (aten.nansum.default, X, [1]),
    (aten.linalg_vector_norm.default, X, 2, [2]),
    (aten._fused_rms_norm.default, X, [6], X[0, 0], 1e-5),
    (aten.nll_loss2d_forward.default, X[..., None], (X[:, 0, :, None] * 5).long(), None, 0, 1),
    (aten._unsafe_index.Tensor, X, [None, IDS]),
    (aten._unsafe_index_put.default, X, [None, IDS], X[:, :3]),
    (aten._unsafe_masked_index_put_accumulate.default, X, KEEP[:, None], [None, IDS], X[:, :3]),
    (ops.LARGEST, X, [1]),
]


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def with_sizes(given, results, flow, axis, length):
    """The arguments of an op that is told the shape of its result."""
    name = next((name for name in ("size", "shape") if name in given), None)
    sizes = zip(flow.results[0], results[0].shape, strict=False)
    return given | ({name: [length if a == axis else n for a, n in sizes]} if name else {})


def compare(op, args, kwargs, rule=None):
    """Checks each axis that the rule takes for kept, and returns their number."""
    given, rule = named_arguments(op, args, kwargs), rule or TABLE[op]
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only]

    def run(named):
        named = tree_map_only(torch.Tensor, torch.clone, named)
        first = [named.pop(name) for name in positional]
        return tensors_in(op(*first, **named))

    results, operands = run(given), tensors_in(given)
    if not results or not (flow := rule.flow(flows.Call(given, operands, results))):
        return 0
    assert (len(flow.operands), len(flow.results)) == (len(operands), len(results)), op
    sizes = dict(zip(flow.results[0], results[0].shape, strict=False))
    checked = 0
    for axis, size in sizes.items():
        met = [
            t.shape[list(a).index(axis)]
            for t, a in zip(operands, flow.operands, strict=True)
            if axis in a
        ]
        if axis in flow.roles or size < 2 or set(met) - {size, *[1] * flow.broadcasts}:
            continue
        rows = torch.tensor([size - 1, 0, size - 1])

        def selected(tensor, axes, rows=rows, axis=axis):
            dim = list(axes).index(axis) if axis in axes else None
            return (
                tensor if dim is None or tensor.shape[dim] == 1 else tensor.index_select(dim, rows)
            )

        new = iter(list(map(selected, operands, flow.operands)))
        before = tree_map_only(torch.Tensor, lambda _, new=new: next(new), given)
        found = run(with_sizes(before, results, flow, axis, len(rows)))
        wanted = list(map(selected, results, flow.results))
        torch.testing.assert_close(found, wanted, equal_nan=True, msg=lambda text: f"{op}: {text}")
        checked += 1
    return checked


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        arguments = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        self.calls += [(op, *arguments)] * (op in TABLE)
        return result


def calls_of(info):
    """The calls of the table's ops that an OpInfo's samples make."""
    recorder = Recorder()
    dtype = torch.float64 if torch.float64 in info.supported_dtypes("cpu") else torch.int64
    tracked = info.supports_autograd and dtype == torch.float64
    for sample in itertools.islice(info.sample_inputs("cpu", dtype, tracked), SAMPLES):
        # In inference mode a composite op reaches the recorder whole.
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode(), recorder:
                info.op(sample.input, *sample.args, **sample.kwargs)
    return [
        call for call in recorder.calls if all(t.layout == torch.strided for t in tensors_in(call))
    ]


def test_kept_axes_commute_with_a_selection():
    checked = collections.Counter()
    for info in (info for info in op_db if info.name.rpartition(".")[2].strip("_") in NAMES):
        for op, args, kwargs in calls_of(info):
            if TABLE[op].name not in UNCHECKED:
                with torch.inference_mode():
                    checked[TABLE[op].name] += compare(op, args, kwargs)
    for op, *args in NOT_IN_OPINFO:
        checked[TABLE[op].name] += compare(op, args, {})
    own = {rule.name for rule in TABLE.values() if rule.flow is not flows.pointwise}
    assert own - UNCHECKED <= set(+checked) and checked["add"]


@pytest.mark.parametrize(
    ("op", "args"),
    [(aten.cumsum.default, (0,)), (aten._softmax.default, (1, False)), (aten.flip.default, ([0],))],
    ids=str,
)
def test_a_wrong_rule_is_noticed(op, args):
    x = torch.rand(4, 5)
    assert compare(op, (x, *args), {}) == 1
    with pytest.raises(AssertionError):
        compare(op, (x, *args), {}, TABLE[aten.neg.default])
