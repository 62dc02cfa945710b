"""PyTorch's own OpInfo samples."""

import contextlib
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from tests import sweep
from tests.harness import DTYPES, EMULATED, without_code_generation

DIFFERENTIABLE = (
    "masked_select",
    "__getitem__",
    "masked_scatter",
    "index_put",
    "repeat_interleave",
)
NAMES = [
    *("nonzero", "argwhere", "nonzero_static", "count_nonzero", "isin", "bincount"),
    *("unique", "unique_consecutive", *DIFFERENTIABLE),
]
INFOS = {op.name: op for op in op_db if op.name in NAMES and not op.variant_test_name}


def is_site(name, sample):
    """Some samples index with integers, repeat by a number or work along a dimension."""
    if name in ("__getitem__", "index_put"):
        indices = tree_leaves(sample.args[0])
        return any(torch.is_tensor(index) and index.dtype == torch.bool for index in indices)
    if name == "repeat_interleave":
        return any(map(torch.is_tensor, tree_leaves([sample.args, sample.kwargs])))
    return sample.kwargs.get("dim") is None


def cases():
    for name, info in INFOS.items():
        for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")):
            in_ci = dtype == (torch.int64 if name == "bincount" else torch.float32)
            yield pytest.param(
                name, dtype, marks=[] if in_ci else pytest.mark.slow, id=f"{name}-{dtype}"
            )


@pytest.mark.parametrize(("name", "dtype"), cases())
def test_samples(target, name, dtype, request):
    differentiable = dtype in (torch.float32, torch.complex64) and name in DIFFERENTIABLE
    samples = INFOS[name].sample_inputs("cpu", dtype, requires_grad=differentiable)
    found = [sample for sample in samples if is_site(name, sample)]
    assert found
    if not request.node.get_closest_marker("slow"):
        found = found[:: -(-len(found) // 4)]

    def run_all(inputs):
        return [INFOS[name].op(x, *args, **kwargs) for x, args, kwargs in inputs]

    inputs = [(sample.input, sample.args, sample.kwargs) for sample in found]
    if name == "repeat_interleave" and differentiable and dtype.is_complex:
        # The backward adds by integer index, which Inductor leaves to ATen for complex numbers.
        target.compile(run_all, fullgraph=True, lowered=False)(inputs)
        inputs = [(x.detach(), args, kwargs) for x, args, kwargs in inputs]
    # On CUDA, eager's nonzero_static has other strides than on the CPU.
    strides = not (name == "nonzero_static" and target is EMULATED)
    target.compile(run_all, fullgraph=True, exact=name != "bincount", strides=strides)(inputs)


SWEPT = [(name, fullgraph) for name in sweep.OPERATORS for fullgraph in (False, True)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("check", [sweep.check_consumer, sweep.check_producer])
@pytest.mark.parametrize("part", range(40))
@pytest.mark.slow
def test_every_operator_beside_a_selection(check, part):
    applied = 0
    with without_code_generation():
        for name, fullgraph in random.Random(0).sample(SWEPT, len(SWEPT))[part::40]:
            print(name, fullgraph)
            with contextlib.suppress(sweep.NotApplicable):
                check(name, fullgraph)
                applied += 1
    assert applied > 20
