"""Loops and branches whose bytecode differs from one version of Python to the next."""

import pytest
import torch
from torch import nn

from tests.capture.test_loops import STRICT, inputs
from tests.harness import without_code_generation

pytestmark = pytest.mark.usefixtures("round_by_round")

scale = 3.0


def in_a_closure():
    offset = torch.ones(2)

    def function(x, labels):
        total = 0
        for label in labels.unique():
            total = total + x[labels == label].sum(0) + offset
        return total

    return function


class Base(nn.Module):
    def forward(self, x):
        return x * 2


class WithSuper(Base):
    def forward(self, x, labels):
        total = 0
        for label in labels.unique():
            total = total + super().forward(x[labels == label]).sum()
        return total


def with_a_comprehension_and_a_lambda(x, labels):
    found, twice = [], lambda t: t * 2
    for label in labels.unique():
        found.append(twice(x[labels == label]).sum())
    return [each + 1 for each in found]


def hiding_a_global_and_a_builtin(x, labels):
    steps = [scale + len for scale, len in ((1, 2), (3, 4))]
    total = 0
    for label in labels.unique():
        total = total + len(x[labels == label]) * scale + steps[0]
    return total


def hiding_a_parameter(x, labels):
    getters = [lambda: x for x in range(2)]  # noqa: B023
    total = 0
    for label in labels.unique():
        total = total + x[labels == label].sum() + getters[0]()
    return total


LOOPS = (with_a_comprehension_and_a_lambda, hiding_a_global_and_a_builtin, hiding_a_parameter)


@pytest.mark.parametrize("function", [in_a_closure(), WithSuper(), *LOOPS])
def test_the_body_of_a_loop_is_compiled(cpp, function):
    with without_code_generation():
        check = cpp.compile(function, STRICT, exact=False, lowered=False)
        for classes in (3, 5):
            check(*inputs(classes))
    assert any("labels == label" in site.source() for site in check.report.sites)


def test_a_branch_beside_a_comprehension_that_hides_a_global(cpp):
    def function(x):
        steps = [scale * 2 for scale in (1, 2)]
        kept = x[x > 0.5]
        if len(kept) > 2:
            kept = kept * scale + sum(step for step in steps)
        return kept

    with without_code_generation():
        check = cpp.compile(function, exact=False, lowered=False, fullgraph=True)
        for x in (torch.ones(5), torch.zeros(5)):
            check(x)
