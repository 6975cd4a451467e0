"""Runs a converted graph in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from partita._check.run_graph import NodeFailure, Values, compute, run_graph
from partita._convert.operators import OPERATORS
from partita._convert.sizes import Sizes
from partita._convert.values import IDS, POSITIONS, STARTS, Value
from partita._convert.writer import write_graph
from partita._errors import Error


def run(
    graph: ir.Graph, ids: Tensor, weights: Mapping[str, Tensor], documents: Sequence[int] = ()
) -> list[Tensor]:
    """`documents` are the lengths of those in each row. Without any, a row is one document."""
    positions = torch.cat([torch.arange(length) for length in documents or ids.shape[1:]])
    starts = (torch.arange(len(positions)) - positions).expand_as(ids)

    def step(node: ir.Node, operands: list[Any], outer: Values) -> Sequence[Any]:
        if not node.domain:
            return compute(node, operands, outer)
        operator = OPERATORS[node.op_type]
        settings = {
            name: _function(x.as_graph()) if x.type == ir.AttributeType.GRAPH else x.value
            for name, x in node.attributes.items()
        }
        more = {STARTS: starts} if operator.gets_documents else {}
        return [operator.compute(*operands, **settings, **more)]

    given = {IDS: ids, POSITIONS: positions.expand_as(ids), STARTS: starts, **weights}
    try:
        return run_graph(graph, given, step=step)
    except NodeFailure as failure:
        raise Error(f"its graph fails at '{failure.node.name}': {failure.__cause__}") from failure


def evaluate(values: Sequence[Value], sizes: Sizes, ids: Tensor) -> list[Tensor]:
    """The values, which must need no weights."""
    return run(write_graph(values, sizes), ids, {})


def _function(graph: ir.Graph) -> Callable[..., Tensor]:
    names = [str(value.name) for value in graph.inputs]
    return lambda *operands: run_graph(graph, dict(zip(names, operands, strict=True)))[0]
