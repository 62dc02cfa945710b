"""The layout rules, with no process group."""

import itertools

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from nzpass import LayoutError, layout
from nzpass.layout import Layout

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def on_mesh(*placements, ndim=2):
    return Layout.from_placements((2, 4), placements, ndim, ("dp", "tp"))


def test_placements_round_trip():
    choices = [R, S0, S1, Partial(), Partial("max")]
    for placements in itertools.product(choices, repeat=3):
        assert Layout.from_placements((2, 3, 2), placements, 2).to_placements() == placements
    assert on_mesh(Shard(-2), S0) == Layout((2, 4), ["dp", "tp"], [("dp", "tp"), None])
    assert str(on_mesh(S1, Partial())) == "(dp: S1, tp: P(sum))"


def test_strided_shards_are_axes_out_of_the_meshs_order():
    assert on_mesh(_StridedShard(0, split_factor=4), S0).dims[0] == ("tp", "dp")
    for order in itertools.permutations("abc"):
        layout = Layout((2, 3, 5), "abc", [order])
        assert Layout.from_placements((2, 3, 5), layout.to_placements(), 1, "abc") == layout


@pytest.mark.parametrize(
    "make",
    [
        lambda: on_mesh(_StridedShard(0, split_factor=2), R),
        lambda: on_mesh(Shard(2), R),
        lambda: on_mesh(R),
        lambda: Layout((2,), ("dp",), ("dp", "dp")),
        lambda: Layout((2,), ("dp",), ("tp",)),
    ],
)
def test_what_is_no_layout(make):
    with pytest.raises(LayoutError):
        make()


@pytest.mark.parametrize("size", range(20))
def test_extents_are_those_of_chunk(size):
    def chunk(values, pieces, number):
        chunks = values.chunk(pieces) if len(values) else []
        return chunks[number] if number < len(chunks) else values[:0]

    for dp, tp in itertools.product(range(2), range(4)):
        begin, length = on_mesh(S0, S0).extent(0, size, {"dp": dp, "tp": tp})
        assert [*range(begin, begin + length)] == chunk(
            chunk(torch.arange(size), 2, dp), 4, tp
        ).tolist()


def test_accepted_layouts():
    whole, flat = on_mesh(R, R), on_mesh(R, R, ndim=1)
    assert layout.nonzero(on_mesh(R, R, ndim=3)) == layout.argwhere(whole) == whole
    assert layout.nonzero(whole, as_tuple=True) == layout.where(whole) == (flat, flat)
    assert layout.nonzero(whole) is layout.nonzero(on_mesh(R, R))  # cached
    assert (
        layout.isin(on_mesh(S0, R), flat, True, True)
        == layout.isin(on_mesh(S0, R))
        == on_mesh(S0, R)
    )
    assert layout.masked_select(whole, flat) == flat
    assert layout.index(on_mesh(R, Shard(2), ndim=3), whole) == on_mesh(R, S1)
    assert layout.index(on_mesh(S1, R), flat) == on_mesh(S1, R)
    assert layout.index_put(on_mesh(S0, S1), on_mesh(S0, R, ndim=1)) == on_mesh(S0, S1)
    assert layout.index_put(on_mesh(S0, S1), whole) == on_mesh(S0, S1)
    assert layout.index_put(whole, whole, flat) == whole


def test_slice():
    assert layout.slice(on_mesh(S0, R), (8, 8), (0, 0), (8, 4)) == (on_mesh(S0, R), (0, 0), (4, 4))
    assert layout.slice(on_mesh(S0, S0), [16, 8], [0, 2], [16, 4])[1:] == ((0, 2), (2, 4))
    assert layout.slice(on_mesh(S0, R), (-1, 8), (2, 0), (6, 8))[1:] == ((1, 0), (3, 8))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: layout.nonzero(on_mesh(R, S1)), "nonzero.*dimension 1.*'tp'"),
        (lambda: layout.nonzero(on_mesh(Partial(), R)), "nonzero.*Partial.*'dp'"),
        (lambda: layout.nonzero(on_mesh(R, R), as_tuple=1), "bool for as_tuple"),
        (lambda: layout.nonzero(None), "nonzero needs the layout"),
        (lambda: layout.where(on_mesh(S0, S0)), "where.*dimension 0.*'dp' and 'tp'"),
        (lambda: layout.isin(on_mesh(Partial(), R)), "isin.*elements.*Partial"),
        (lambda: layout.isin(on_mesh(R, R), on_mesh(S0, R)), "dimension 0 of its test_elements"),
        (lambda: layout.isin(on_mesh(R, R), Layout((8,), ("x",), [None])), "one mesh"),
        (lambda: layout.slice(on_mesh(S0, R), (8, 8), (0, 0), (4, 4)), "slice.*dimension 0.*'dp'"),
        (lambda: layout.masked_select(on_mesh(R, R), on_mesh(S0, R)), "dimension 0 of its mask"),
        (
            lambda: layout.index(on_mesh(R, S1), on_mesh(R, R, ndim=1), 1),
            "dimension 1 of its input",
        ),
        (lambda: layout.index_put(on_mesh(S0, R), on_mesh(S1, R)), "dimension 1 of its mask"),
        (lambda: layout.index_put(on_mesh(S0, R), on_mesh(R, R), on_mesh(R, R)), "its input"),
    ],
)
def test_rejections_name_the_op_the_dimension_and_the_axis(call, words):
    with pytest.raises(ValueError, match=words) as raised:
        call()
    assert raised.type is LayoutError
