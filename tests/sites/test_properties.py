"""Seeded property tests over shapes, strides and densities."""

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._sympy.functions import Max, Min

from nzpass.graph.sizes import equal_for_every_count
from tests.harness import EMULATED, numbered, random_mask, relaid
from tests.sites.test_selection import DENSITIES, both

LAYOUTS = ["contiguous", "transposed", "channels_last", "sliced", "padded"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_property_shapes_and_densities(target, layout):
    def select(x, mask):
        return *both(x, mask), x[mask[:, :, 0]], x[:, mask[0]], x[:, mask[0, :, 0]]

    check = target.compile(select, dynamic=True)
    check(*(relaid(t, layout) for t in (numbered((5, 7, 9)), random_mask((5, 7, 9), 0.5))))
    sizes = st.sampled_from([2, 3, 7, 16, 33])

    @settings(max_examples=8 if target is EMULATED else 40)
    @given(
        st.tuples(sizes, sizes, sizes | st.just(65)), st.sampled_from(DENSITIES), st.integers(0, 99)
    )
    def agrees(shape, density, seed):
        torch.manual_seed(seed)
        check(relaid(numbered(shape), layout), relaid(random_mask(shape, density), layout))

    agrees()
    assert check.report.graphs <= 2


def test_property_clustered_masks(target):
    check = target.compile(both, dynamic=True)

    @given(
        st.lists(
            st.tuples(st.integers(2, 2500), st.sampled_from(DENSITIES)), min_size=1, max_size=5
        )
    )
    def agrees(runs):
        mask = torch.cat([random_mask(length, density) for length, density in runs])
        check(numbered(mask.shape), mask)

    agrees()


COUNT = sympy.Symbol("count", integer=True)
SIZES = st.recursive(
    st.sampled_from([COUNT, -COUNT, 2 * COUNT]) | st.integers(-3, 3).map(sympy.Integer),
    lambda parts: st.builds(
        lambda combine, a, b: combine(a, b),
        st.sampled_from([sympy.Add, lambda a, b: a - b, Min, Max]),
        parts,
        parts,
    ),
    max_leaves=4,
)


@given(SIZES, SIZES)
def test_property_sizes_called_equal_are_equal_for_every_count(a, b):
    for left, right in ((a, b), (Max(a, b), a), (Min(a, b) + Max(a, b), a + b)):
        if equal_for_every_count(left, right):
            assert all((left - right).subs(COUNT, n) == 0 for n in (*range(20), 10**6))


def test_sizes_that_differ_only_past_a_large_constant():
    assert equal_for_every_count(Min(COUNT, 1000) + Max(COUNT - 1000, 0), COUNT)
    assert not equal_for_every_count(Min(COUNT, 1000), COUNT)
    assert not equal_for_every_count(Min(COUNT, 1000), Min(COUNT, 1001))
