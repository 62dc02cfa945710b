"""Checks a graph after each pass, so that a broken graph names the pass that broke it."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from nzpass import passes
from nzpass._torch.fakes import fake_call, fake_mode_of


def verify(pass_name, graph):
    try:
        graph.lint()
    except RuntimeError as error:
        raise AssertionError(f"after {pass_name}: {error}") from error
    if getattr(passes, pass_name).stage in ("forward", "dynamo"):
        return
    defined = set()
    for node in graph.nodes:
        where = f"after {pass_name}: {node.format_node()}"
        values = [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]
        for symbol in node.meta.get("unbacked_bindings") or ():
            shape_env = fake_mode_of(graph).shape_env
            symbol = shape_env.unbacked_renamings.get(symbol, symbol)
            assert symbol not in defined, f"{where} defines {symbol} again"
            defined.add(symbol)

        ours = getattr(node.target, "namespace", "") == "nzpass"
        if ours and "unbacked_bindings" not in node.meta and len(values) == 1:
            inputs = fx.map_arg(node.args, lambda argument: argument.meta["val"])
            (expected,) = tree_leaves(fake_call(node.target, *inputs))
            assert values[0].dtype == expected.dtype, where
            for size, wanted in zip(values[0].shape, expected.shape, strict=True):
                assert statically_known_true(size == wanted), where

    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    for node in graph.nodes:
        if getattr(node.target, "namespace", "") == "nzpass":
            undefined = set(free_unbacked_symbols(node.meta["val"])) - defined
            given = [v for v in inputs if isinstance(v, (torch.Tensor, torch.SymInt))]
            assert undefined <= set(free_unbacked_symbols(given)), f"after {pass_name}: {node}"
