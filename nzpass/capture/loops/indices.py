"""Gives a part the number in a loop's 0-d tensor, as an index. The tensor would break its graph.

weights[e]  ->  weights[e if n is None or weights is no tensor else n],  where n = as_number(e)
"""

import ast
from typing import Any

import torch

from nzpass._torch import bytecode
from nzpass.capture.loops.containers import path
from nzpass.capture.syntax import dataflow
from nzpass.capture.syntax.source import PREFIX, fresh_name, statements

AS_NUMBER = f"{PREFIX}as_number"


def as_number(index: Any) -> int | None:
    is_number = (
        type(index) is torch.Tensor
        and not index.dim()
        and index.dtype in (torch.int32, torch.int64)
    )
    return int(index) if is_number else None


bytecode.never_compiled(as_number.__code__)


def with_numbers(
    body: list[ast.stmt], targets: dataflow.Names, sources: dataflow.Names
) -> list[ast.stmt]:
    """Changes `body`, and gives the statements that have to run before it.

    `targets` are the variables of the loops around it, which take their values from `sources`.
    """
    numbers: dict[str, str] = {}
    targets -= dataflow.writes(*body)
    for statement in body:
        for node in list(dataflow.own_nodes(statement)):
            if not isinstance(node, ast.Subscript) or not (source := path(node.value)):
                continue
            keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            for place, key in enumerate(keys):
                if isinstance(key, ast.Name) and key.id in targets:
                    n = numbers.setdefault(key.id, fresh_name())
                    text = (
                        f"{key.id} if {n} is None or not hasattr({source}, 'index_select') else {n}"
                    )
                    keys[place] = statements(text, key)[0].value
            node.slice = node.slice if isinstance(node.slice, ast.Tuple) else keys[0]
        if dataflow.mutated(statement) & sources:  # perhaps the tensor that the index is a view of
            break
    return statements(
        "\n".join(f"{n} = {AS_NUMBER}({name})" for name, n in numbers.items()), body[0]
    )
