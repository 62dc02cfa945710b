"""PyTorch's own OpInfo samples."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.harness import DTYPES

QUICK = [torch.float32]


def samples(name, dtype):
    (info,) = [op for op in op_db if op.name == name and not op.variant_test_name]
    differentiable = dtype in (torch.float32, torch.complex64) and name in (
        "masked_select",
        "__getitem__",
    )
    for sample in info.sample_inputs("cpu", dtype, requires_grad=differentiable):
        key = sample.args[0] if name == "__getitem__" else ()
        parts = key if isinstance(key, (tuple, list)) else (key,)
        if name != "__getitem__" or any(getattr(p, "dtype", None) == torch.bool for p in parts):
            yield info.op, sample


@pytest.mark.parametrize(
    "dtype", [d if d in QUICK else pytest.param(d, marks=pytest.mark.slow) for d in DTYPES], ids=str
)
@pytest.mark.parametrize("name", ["nonzero", "argwhere", "masked_select", "__getitem__"])
def test_samples(target, name, dtype):
    found = list(samples(name, dtype))
    assert found

    def run_all(inputs):
        pairs = zip(found, inputs, strict=True)
        return [op(x, *args, **sample.kwargs) for (op, sample), (x, args) in pairs]

    target.compile(run_all, fullgraph=True)([(sample.input, sample.args) for _, sample in found])
