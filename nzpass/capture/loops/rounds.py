"""What Dynamo traces in place of a loop that is to be flattened: see `flattening`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_true, has_static_value

from nzpass._torch.dynamo import never_breaking, refuse
from nzpass._torch.nodes import check
from nzpass.capture.loops.members import Member
from nzpass.graph import markers
from nzpass.runtime.flattened import given_up

NO_TENSOR = "it goes through Python's own sequence, and not a tensor, a range or a ModuleList"
_PLAIN = Tensor, nn.Parameter
_DTYPES = (bool, torch.bool), (int, torch.int64), (float, torch.float64)


class Items:
    """An iterable whose length need not be known. `item` takes the number of the round."""

    def __init__(self, size: Any, item: Callable[[Any], Any]) -> None:
        self.size, self._item, self._found = size, item, []  # type: ignore[var-annotated]

    def at(self, number: Any) -> Any:
        """Two splits by one list of sizes have to get the same symbol."""
        if not self._found:
            self._found.append(self._item(number))
        return self._found[0]


def _items(iterable: Any) -> Items:
    if isinstance(iterable, Items):
        return iterable
    if isinstance(iterable, range):
        return _range(iterable.start, iterable.stop, iterable.step)
    if type(iterable) is nn.ModuleList:
        return Items(len(iterable), lambda number: Member(iterable, number))
    return _unbind(iterable)


def _integer(number: Any) -> Any:
    number = number.item() if isinstance(number, Tensor) else number
    return number if isinstance(number, int) else refuse("it counts with what is no integer")


def _range(first: Any, last: Any = None, step: Any = 1) -> Items:
    first, last = (0, _integer(first)) if last is None else (_integer(first), _integer(last))
    if not (isinstance(step, int) and has_static_value(step) and step > 0):
        refuse("its range has a step that is not a positive constant")
    check(last >= first)
    return Items((last - first + step - 1) // step, lambda number: first + number * step)


def _enumerate(iterable: Any, start: Any = 0) -> Items:
    items, first = _items(iterable), _integer(start)
    return Items(items.size, lambda number: (first + number, items.at(number)))


def _zip(*iterables: Any, strict: bool = False) -> Items:
    every = [_items(each) for each in iterables]
    size = every[0].size
    for items in every[1:]:
        if not guard_or_true(items.size == size):
            refuse("it zips sequences of different lengths")
        check(items.size == size)
    return Items(size, lambda number: tuple([items.at(number) for items in every]))


def _unbind(tensor: Any, dim: int = 0) -> Items:
    if not isinstance(tensor, Tensor):
        refuse(NO_TENSOR)
    return Items(tensor.shape[dim], lambda number: tensor.select(dim, number))


def _tolist(tensor: Any) -> Items:
    items = _unbind(tensor)
    if tensor.dim() != 1:
        refuse("it goes through a list of lists")
    copy = tensor.clone()  # the loop may write to the tensor
    return Items(items.size, lambda number: copy.select(0, number).item())


def _split(tensor: Any, sizes: Any, dim: int = 0) -> Items:
    if not (isinstance(tensor, Tensor) and isinstance(sizes, Items)):
        refuse("the sizes of its pieces do not come from a tensor's tolist() in this function")

    def piece(number: Any) -> Tensor:
        size = _integer(sizes.at(number))
        check(size >= 0)
        return markers.piece(tensor, size, dim % tensor.dim())

    return Items(sizes.size, piece)


_METHODS: dict[str, Any] = {"tolist": _tolist, "split": _split, "unbind": _unbind}
_FUNCTIONS = (
    *((range, _range), (enumerate, _enumerate), (zip, _zip)),
    *((torch.split, _split), (torch.unbind, _unbind)),
)


def lazily(owner: Any, name: str, *args: Any, **kwargs: Any) -> Items:
    """Stands for a call of `owner`, or of its attribute `name`, that makes an iterable."""
    with never_breaking():
        if isinstance(owner, Tensor):
            return _METHODS[name](owner, *args, **kwargs)  # type: ignore[no-any-return]
        function = getattr(owner, name) if name else owner
        for known, own in _FUNCTIONS:
            if function is known:
                return own(*args, **kwargs)  # type: ignore[no-any-return, operator]
        refuse("nzpass does not know what it goes through")


class Collected(NamedTuple):
    """The items of a list: stacked, or joined along a dimension in which they have `sizes`."""

    data: Any  # None if no round can append
    sizes: Any
    are_numbers: bool


def run(
    iterable: Any, body: Callable[[Any], None], file: str, line: int, slots: int, sums: Any
) -> list[Collected]:
    """Traces one round for all. `sums` has the variables that the loop adds to."""
    with never_breaking():
        if f"{file}:{line}" in given_up:
            refuse("its checks have failed in most calls")
        items = _items(iterable)
    number = markers.begin(items.size, line)  # a loop around this one may break the graph here
    with never_breaking():
        check(number < items.size)
        if _arm(None, True, body, (items.at(number),))[0]:
            refuse("every round raises")
        found = markers.end(2 * slots, [each for each in sums if isinstance(each, Tensor)])
        return [_collected(*found[4 * slot : 4 * slot + 4]) for slot in range(slots)]


def _collected(data: Any, sizes: Any, numbers: Any, _: None) -> Collected:
    if data is not None and numbers is not None:
        refuse("it collects both tensors and numbers")
    return Collected(data, sizes, False) if numbers is None else Collected(numbers, None, True)


def _tensor(number: Any) -> Tensor:
    for kind, dtype in _DTYPES:
        if isinstance(number, kind):
            return torch.full(
                (), torch.sym_ite(number, 1, 0) if kind is bool else number, dtype=dtype
            )
    refuse("it keeps what is neither a plain tensor nor a number")


def collect(slot: int, item: Any, is_kept: bool, escapes: bool) -> None:
    is_number = type(item) not in _PLAIN
    markers.collect(2 * slot + is_number, _tensor(item) if is_number else item, is_kept, escapes)


def add(slot: int, term: Any) -> None:
    """A sum does not see a later write to its term."""
    collect(slot, term.clone() if isinstance(term, Tensor) else term, False, False)


def _arm(test: Any, wanted: bool, arm: Callable[..., Any], given: Any) -> tuple[bool, Any]:
    """Whether it raises, and else its result."""
    markers.enter(test, wanted)
    try:
        fails, result = False, arm(*given)
    except Exception:  # eager raises it again, if a round comes here
        fails, result = True, None
    markers.leave(fails)
    return fails, result


def choose(test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], given: Any) -> Any:
    """An `if` in a round. Each arm runs for the rounds that take it."""
    if not isinstance(test, Tensor) and (
        not isinstance(test, (int, float)) or has_static_value(test)
    ):
        return then(*given) if test else otherwise(*given)
    test = test.reshape(()) if isinstance(test, Tensor) else test
    first_fails, first = _arm(test, True, then, given)
    second_fails, second = _arm(test, False, otherwise, given)
    if first_fails and second_fails:
        raise RuntimeError("Both arms raise.")
    return second if first_fails else first if second_fails else _merged(first, second)


def _merged(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first if first is second else markers.merge(first, second)
    if type(first) is tuple and type(second) is tuple and len(first) == len(second):
        return tuple([_merged(*pair) for pair in zip(first, second, strict=True)])
    if first is None and second is None:
        return None
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        refuse("a value is a tensor in only one arm of an `if`")
    return markers.merge(_tensor(first), _tensor(second)).item()


def looked_up(container: Any, key: Any) -> Any:
    """`container[key]`, which is then called."""
    if type(container) is nn.ModuleList:
        return Member(container, _integer(key))
    return container[key]


def require_plain(*values: Any) -> None:
    for each in values:
        if isinstance(each, Member):
            refuse("it does more with a module than call it")
        if isinstance(each, (tuple, list)):
            require_plain(*each)


def _something(items: Collected) -> Tensor:
    """The data of a list that is not empty. A call with an empty one runs in eager."""
    if items.data is None:
        refuse("one of its results gets no value")
    check((items.data if items.sizes is None else items.sizes).shape[0] > 0)
    return items.data  # type: ignore[no-any-return]


def _stack(items: Collected) -> Tensor:
    if items.sizes is not None:
        refuse("it stacks tensors whose sizes differ from round to round")
    return _something(items)


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.requires_grad
    return isinstance(value, float), isinstance(value, bool)


def added(total: Any, terms: list[tuple[Collected, int]], in_place: bool = False) -> Any:
    """`total` after the items of each statement have been added, times its sign."""
    with never_breaking():
        terms, before = [pair for pair in terms if pair[0].data is not None], _form(total)
        if not (type(total) in _PLAIN or isinstance(total, (int, float))):
            refuse("it adds to what is neither a plain tensor nor a number")
        forms = []
        for items, sign in terms:
            if items.sizes is not None:
                refuse("it adds tensors whose sizes differ from round to round")
            if items.are_numbers:
                change = items.data.sum().item()
            else:
                dtype = (total + items.data.sum(0).to(items.data.dtype)).dtype
                change = items.data.to(dtype).sum(0, dtype=dtype)
            if not in_place:
                total = total + change if sign > 0 else total - change
            elif sign > 0:
                total += change
            else:
                total -= change
            forms.append(_form(change))
        # Where no round has added, eager's sum keeps its type. Such a call runs in eager.
        counts = [items.data.shape[0] for items, _ in terms]
        if _form(total) != before:
            for count in [sum(counts)] if all(form == forms[0] for form in forms) else counts:
                check(count > 0)
        return total


def last(items: Collected) -> Any:
    """What a variable holds after the loop."""
    with never_breaking():
        data = _something(items)
        if items.sizes is None:
            return data[-1].item() if items.are_numbers else data[-1].clone()
        size, dim = items.sizes.flatten()[-1].item(), items.sizes.dim() - 1
        check(size >= 0)
        return data.index_select(
            dim, torch.arange(size, device=data.device) + (data.shape[dim] - size)
        )


def _stacked(items: Collected, dim: int = 0) -> Tensor:
    return _stack(items).movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _concatenated(items: Collected, dim: int = 0) -> Tensor:
    data = _something(items)
    if items.sizes is not None and dim % data.dim() == items.sizes.dim() - 1:
        return data.clone(memory_format=torch.contiguous_format)
    if data.dim() < 2 or not 1 - data.dim() <= dim < data.dim() - 1:
        refuse("it joins its items along a dimension that they lack")
    dim %= data.dim() - 1
    return _stacked(items, dim).flatten(dim, dim + 1)


def _as_tensor(items: Collected, dtype: Any = None, device: Any = None) -> Tensor:
    data = _stack(items)
    if data.dim() > 1:
        refuse("it makes a tensor of tensors")
    floats = items.are_numbers and data.is_floating_point()
    dtype = dtype or (torch.get_default_dtype() if floats else data.dtype)
    return torch.empty(data.shape, dtype=dtype, device=device).copy_(data.detach())


def consumed(function: Any, items: Collected, *args: Any, **kwargs: Any) -> Any:
    """`function(items, ...)`, with no list."""
    with never_breaking():
        if function is len:
            return (
                0
                if items.data is None
                else (items.data if items.sizes is None else items.sizes).shape[0]
            )
        if function is sum and not kwargs:
            return added(args[0] if args else 0, [(items, 1)])
        if function is torch.tensor:
            return _as_tensor(items, *args, **kwargs)
        if function is torch.stack and not items.are_numbers:
            return _stacked(items, *args, **kwargs)
        if function is torch.vstack and not items.are_numbers and not (args or kwargs):
            rank = _something(items).dim() - (items.sizes is None)
            return (
                _concatenated(items) if rank > 1 else _stacked(items).view(items.data.shape[0], -1)
            )
        if (function is torch.cat or function is torch.concat) and not items.are_numbers:
            return _concatenated(items, *args, **kwargs)
        refuse("nzpass does not know the function that takes its list")


class Unfinished(NamedTuple):
    """A function's result, and the lists that Python has yet to fill, each with its items."""

    result: Any
    lists: Any
