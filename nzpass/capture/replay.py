"""When a compiled graph fails, Python runs its frame again from the start, in eager.

Dynamo calls the graph before it does anything else that the frame does. So the second run gives
eager's own error, after the effects that come before it, and the frame's handlers see it. That
needs the graph to have left no trace: see `Recovery`.
"""

import functools
import logging
import operator
import random
import threading
import traceback
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import networkx
import sympy
import torch
from torch import Tensor, fx

from nzpass._torch import autograd, bytecode, calls, dynamo
from nzpass._torch.nodes import all_nodes, assert_scalar, innermost, location
from nzpass._torch.symbols import bound_symbols, is_sized, symbols_of, typical_size
from nzpass.capture import crashes
from nzpass.capture.notes import (
    dependencies,
    fake_of,
    inner_nodes,
    notes,
    storages_of,
    tensors_of,
    written_by,
    written_inputs,
)
from nzpass.capture.reruns import ERRORS, has_plain_inputs
from nzpass.ops.checks import MOST
from nzpass.report import Location

log = logging.getLogger("nzpass")

_SMALL = 2**16  # elements, whose copy takes less time than a compiled call


@dataclass
class Recovery:
    """What it takes to run a frame again, once its graph has failed."""

    may_fail: bool = False
    written: list[int] = field(default_factory=list)  # the places of the inputs that it writes to
    # Those that it may have written to by then, and has to restore.
    saved: list[int] = field(default_factory=list)
    # Those that take longer to copy than the graph takes, each with the nodes that write to it.
    large: dict[int, list[fx.Node]] = field(default_factory=dict)
    # The nodes that may have run by then, and whose effects cannot be undone.
    unrepeatable: list[fx.Node] = field(default_factory=list)
    on_counts: bool = False  # whether a condition on a count is among what may fail


def recovery_of(module: fx.GraphModule, conditions: Collection[sympy.Basic], own: bool) -> Recovery:
    """`conditions` are what the graph asserts of its counts, unless that is true of any.

    `own` says that stock torch.compile would have left some of it to eager.
    """
    graph, order = module.graph, dependencies(module.graph)
    asserted = {symbol for condition in conditions for symbol in symbols_of(condition)}

    def may_fail(node: fx.Node) -> bool:
        return notes(node).checks or not asserted.isdisjoint(bound_symbols(node))

    failing = [node for node in graph.nodes if any(map(may_fail, inner_nodes(node)))]
    found = Recovery(bool(failing), written_inputs(module), on_counts=bool(asserted))

    @functools.cache
    def unordered(node: fx.Node) -> set[fx.Node]:
        """What may fail after it, since Inductor keeps only the order of dependent nodes."""
        return set(failing) - networkx.ancestors(order, node) - {node} if failing else set()

    unknown = (node for node in graph.nodes if any(notes(n).unknown for n in inner_nodes(node)))
    found.unrepeatable = list(filter(unordered, unknown))

    inputs, steps = graph.find_nodes(op="placeholder"), [n for n in graph.nodes if _is_call(n)]
    work = sum(_elements(t) for n in steps if not _is_view(n) for t in tensors_of(n)) * own
    for place in found.written:
        storages = storages_of(inputs[place])
        writes = [node for node in steps if written_by(node) & storages]
        if not (early := list(filter(unordered, writes))):
            continue
        if (fake := fake_of(inputs[place])).requires_grad and not fake.is_leaf:
            found.unrepeatable += early  # they also add to the tensor's history
            continue
        reads = (n for n in steps if storages_of(*n.all_input_nodes) & storages and tensors_of(n))
        repeatable = all(notes(node).overwrites for node in writes) and all(
            node in writes or _is_view(node) or node > writes[-1] for node in reads
        )
        if repeatable and all(other > node for node in early for other in unordered(node)):
            continue  # eager too has done these writes, and doing them again changes nothing
        if _elements(fake_of(inputs[place])) <= max(_SMALL, work):
            found.saved.append(place)
        elif not repeatable:
            found.large[place] = early
    return found


def may_fail_late(module: fx.GraphModule) -> bool:
    """Whether a call uses a count, of which its decomposition may assert more than is known."""
    nodes = all_nodes(module)
    users = (node for node in nodes if tensors_of(node) and not notes(node).site)
    sized = any(is_sized(fake_of(source)) for node in users for source in node.all_input_nodes)
    return sized and not any(notes(node).unknown for node in nodes)


def _is_call(node: fx.Node) -> bool:
    return node.op.startswith("call")


def _is_view(node: fx.Node) -> bool:
    return storages_of(node) <= storages_of(*node.all_input_nodes) and not notes(node).writes


def _elements(tensor: Tensor) -> int:
    return typical_size(tensor.numel()) or 0


def _held(value: Any) -> None:
    """Keeps Dynamo from dropping an unused subscript before `keep_unused_checks` sees it."""


def hold(node: fx.Node) -> None:
    if node.target is operator.getitem and dynamo.is_outermost():
        node.graph.call_function(_held, (node,))


def release(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_held):
        module.graph.erase_node(node)
    module.recompile()


def keep_unused_checks(module: fx.GraphModule) -> int:
    """Adds to the results each value that nothing uses, if eager may raise in computing it.

    Returns their number.
    """
    graph, order = module.graph, dependencies(module.graph)
    used, output = set[fx.Node](), graph.output_node()
    kept = []
    for node in reversed(graph.nodes):
        needed = node is output or notes(node).writes or not used.isdisjoint(order[node])
        if not needed and notes(node).checks and isinstance(fake_of(node), Tensor):
            with graph.inserting_before(output):
                kept.append(graph.call_method("detach", (node,)))
            kept[-1].meta["example_value"] = fake_of(node).detach()
        elif not needed:
            continue
        used.add(node)
    if kept:
        output.args = ((*output.args[0], *kept),)  # type: ignore[misc]
        module.recompile()
    return len(kept)


_failure = threading.local()  # a graph's error, and the state of `random` before its frame


def recovering(compiled: Any, recovery: Recovery, extra: int) -> Any:
    """Wraps a compiled graph whose frame has a `Replay`, and drops its `extra` last results."""
    written, saved = recovery.written, recovery.saved

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        copies = saved and [args[place].detach().clone() for place in saved]
        versions = written and autograd.versions([args[place] for place in written])
        tracking = torch.is_grad_enabled()
        try:
            results = compiled(*args)
        except (*ERRORS, NameError) as error:  # that is Inductor's, for a count that it misplaced
            if str(MOST) in str(error):
                raise  # eager's sum of such repeats wraps round, and it writes past its result
            autograd.set_grad_enabled(tracking)
            for place, copy in zip(saved, copies, strict=True):
                args[place].data.copy_(copy)
            autograd.set_versions([args[place] for place in written], versions)
            _failure.error = error
            raise bytecode.Restart from None
        return results[:-extra] if extra else results

    return call


@dataclass
class Replay:
    """Runs a frame whose graph has failed.

    Unless the frame has a handler or its graph speculates, a failure that eager does not share is
    a fault in nzpass.
    """

    code: types.CodeType
    handles: bool
    speculates: bool
    draws: bool  # from Python's `random`, which Dynamo does before it calls the graph
    strict: bool  # whether such a fault is an error

    def install(self, compiled: Any) -> None:
        # Unlike a method, a partial can be among a code object's constants.
        again = functools.partial(calls.undisturbed, self._in_python)
        before = functools.partial(calls.undisturbed, _note_random_state) if self.draws else None
        bytecode.restartable(compiled, self.code, before, again)

    def _in_python(self, function: Any, *arguments: Any) -> Any:
        error = vars(_failure).pop("error")
        log.debug("running %s again in eager", self.code.co_name, exc_info=error)
        traceback.clear_frames(error.__traceback__)  # which hold the graph's buffers
        if self.draws:
            random.setstate(_failure.state)
        try:
            result = function(*arguments)
        except ERRORS as own:
            if not self.handles:
                _add_line(own, error)
            raise
        if not (self.handles or self.speculates or isinstance(error, torch.OutOfMemoryError)):
            if self.strict:
                raise error
            crashes.warn(error, Location(self.code.co_filename, self.code.co_firstlineno))
        return result


def _note_random_state() -> None:
    _failure.state = random.getstate()


def _add_line(own: Exception, error: Exception) -> None:
    if len(own.args) < 2 and all(isinstance(each, str) for each in own.args):
        frames = traceback.extract_tb(own.__traceback__)
        quote = innermost([Location(f.filename, f.lineno or 0) for f in frames]).quote()
        # The kernels' own checks also say what they have counted.
        found = [str(error)] * ('File "' in str(error))
        own.args = ("\n\n".join([*own.args, *[quote] * (quote not in str(error)), *found]),)


def explaining(module: fx.GraphModule, compiled: Any, extra: int) -> Callable[..., Any]:
    """For a frame that cannot run again. Inductor's own error says only "u0 >= 4"."""
    asserts = (node for node in all_nodes(module) if node.target is assert_scalar)
    places = {str(node.args[1]): location(node) for node in asserts}

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        try:
            results = compiled(*args)
        except RuntimeError as error:
            if "index out of bounds" in str(error):
                raise IndexError(str(error)) from None
            for where in (where for text, where in places.items() if f" {error} " in text):
                cause = f"This program needs {error} to hold, of a size that depends on the data."
                raise RuntimeError(f"{cause}\n\n{where.quote()}") from None
            raise
        return results[:-extra] if extra else results

    return call


def can_run_in_eager(module: fx.GraphModule) -> bool:
    """Eager has no sites for DTensors, and does not notice a selection that has been altered."""
    stored = any(getattr(node.target, "namespace", "") == "nzpass" for node in all_nodes(module))
    return has_plain_inputs(module) and not stored
