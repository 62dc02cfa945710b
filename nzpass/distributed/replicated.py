"""Describes the operations on DTensors that every rank runs whole, on replicated inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nzpass._torch.dtensors import is_dtensor
from nzpass.analysis.sites import is_mask
from nzpass.distributed import shards
from nzpass.distributed.description import Operation, replicated_result, whole_operand
from nzpass.distributed.indexing import through_whole
from nzpass.layout import rules


def _whole(
    name: str, run: Callable[..., Any], tested: str = "", written: Any = None, **tensors: Any
) -> Operation:
    """`run` takes the local tensors. Of the one called `tested`, only the zeros matter."""
    operands = {role: whole_operand(name, role, t, role == tested) for role, t in tensors.items()}

    def local(*inputs: Any) -> Any:
        result = replicated_result(inputs[0], run(*(tensor.to_local() for tensor in inputs)))
        if written is None:
            return result
        shards.write_back(written, result)
        return written

    return Operation(name, operands, getattr(rules, name), local)


def unique(input: Any, *args: Any, **kwargs: Any) -> Operation:
    return _whole("unique", lambda x: torch.unique(x, *args, **kwargs), input=input)


def unique_consecutive(input: Any, *args: Any, **kwargs: Any) -> Operation:
    name = "unique_consecutive"
    return _whole(name, lambda x: torch.unique_consecutive(x, *args, **kwargs), input=input)


def nonzero_static(input: Any, **kwargs: Any) -> Operation:
    return _whole("nonzero_static", lambda x: x.nonzero_static(**kwargs), "input", input=input)


def count_nonzero(input: Any, dim: Any = None) -> Operation | None:
    return (
        _whole("count_nonzero", torch.count_nonzero, "input", input=input) if dim is None else None
    )


def bincount(input: Any, weights: Any = None, minlength: int = 0) -> Operation:
    def run(bins: Tensor, weights: Tensor | None = None) -> Tensor:
        return torch.bincount(bins, weights, minlength)

    return _whole("bincount", run, input=input, **{} if weights is None else {"weights": weights})


def repeat_interleave(
    input: Any, repeats: Any = None, *args: Any, **kwargs: Any
) -> Operation | None:
    def run(*tensors: Any) -> Tensor:
        return torch.repeat_interleave(*tensors, *args, **kwargs)

    if repeats is None:
        return _whole("repeat_interleave", run, repeats=input)
    counted = isinstance(repeats, Tensor)
    return _whole("repeat_interleave", run, input=input, repeats=repeats) if counted else None


def masked_scatter(input: Any, mask: Any, source: Any, *, written: Any = None) -> Operation:
    tested = "mask" if mask.dtype == torch.bool else ""
    tensors = {"input": input, "mask": mask, "source": source}
    return _whole("masked_scatter", torch.masked_scatter, tested, written, **tensors)


def masked_scatter_(input: Any, mask: Any, source: Any) -> Operation:
    return masked_scatter(input, mask, source, written=input)


def index_put(
    input: Any, indices: Any, values: Any, accumulate: bool = False, *, written: Any = None
) -> Operation | None:
    def write(whole: Any, key: Any, values: Any) -> Any:
        result = replicated_result(whole, whole.to_local().index_put(key, values, accumulate))
        if written is None:
            return result
        shards.write_back(written, result)
        return written

    masked = any(map(is_mask, indices)) and is_dtensor(input)
    return through_whole("index_put", input, tuple(indices), values, write) if masked else None


def index_put_(input: Any, indices: Any, values: Any, accumulate: bool = False) -> Operation | None:
    return index_put(input, indices, values, accumulate, written=input)


ALL = (
    *(unique, unique_consecutive, nonzero_static, count_nonzero, bincount, repeat_interleave),
    *(masked_scatter, masked_scatter_, index_put, index_put_),
)
