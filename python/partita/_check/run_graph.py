"""Runs an ONNX graph in PyTorch, with dropout off."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from partita._check.onnx_operators import OPERATORS, converted
from partita._notes import STOP_GRADIENT

Values = dict[ir.Value | None, Any]
Compute = Callable[[ir.Node, list[Any], Values], Sequence[Any]]


class NodeFailure(Exception):
    def __init__(self, node: ir.Node) -> None:
        super().__init__(node.name)
        self.node = node


def unknown_nodes(graph: ir.Graph) -> list[ir.Node]:
    known = {*OPERATORS, "If", "Loop"}
    return [node for node in graph.all_nodes() if node.domain or node.op_type not in known]


def compute(node: ir.Node, operands: list[Any], outer: Values) -> Sequence[Any]:
    settings = {
        name: _as_tensor(setting.value)
        if setting.type == ir.AttributeType.TENSOR
        else setting.value
        for name, setting in node.attributes.items()
    }
    if node.op_type == "If":
        return _run_body(settings["then_branch" if operands[0] else "else_branch"], [], outer)
    if node.op_type == "Loop":
        return _run_loop(settings["body"], operands, outer)
    if STOP_GRADIENT in node.metadata_props:
        return [operands[0].detach()]
    results = OPERATORS[node.op_type](*operands, **settings)
    return results if isinstance(results, tuple) else [results]


def run_graph(
    graph: ir.Graph,
    given: Mapping[str, Tensor],
    wanted: Sequence[ir.Value] = (),
    step: Compute = compute,
) -> list[Tensor]:
    """`given` has the inputs, and any weights in place of the graph's. Gives `wanted` or outputs.

    A value is let go after its last reader, and a weight is widened only while it is read.
    """
    wanted = wanted or list(graph.outputs)
    device = next(iter(given.values())).device
    values: Values = {None: None}
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.name in given:
            values[value] = given[value.name]
    kept = set(wanted)
    last_readers = {value: node for node in graph for value in _read_by(node)}
    for node in graph:
        try:
            results = step(node, [_read(value, values, device) for value in node.inputs], values)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise NodeFailure(node) from error
        values.update(zip(node.outputs, results, strict=False))
        for value in [*_read_by(node), *node.outputs]:
            if last_readers.get(value, node) is node and value not in kept:
                values.pop(value, None)
    return [_read(value, values, device) for value in wanted]


def _read_by(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None)
    for setting in node.attributes.values():
        if setting.type == ir.AttributeType.GRAPH:
            for inner in setting.value:
                yield from _read_by(inner)


def _read(value: ir.Value | None, values: Values, device: torch.device | None = None) -> Any:
    x = values[value] if value is None or value in values else _as_tensor(value.const_value)
    if not isinstance(x, Tensor):
        return x
    if x.is_floating_point():
        return x.to(device, torch.promote_types(x.dtype, torch.float32))
    return x.to(device, torch.bool if x.dtype == torch.bool else torch.int64)


def _as_tensor(stored: Any) -> Tensor:
    held = getattr(stored, "raw", None)
    if not isinstance(held, Tensor):
        wide = np.float64 if stored.dtype.is_floating_point() else np.int64
        held = torch.from_numpy(stored.numpy().astype(wide))
    return converted(held.detach(), stored.dtype)


def _run_body(body: ir.Graph, arguments: Sequence[Any], outer: Values) -> list[Any]:
    values = outer | dict(zip(body.inputs, arguments, strict=True))
    for node in body:
        results = compute(node, [_read(value, values) for value in node.inputs], values)
        values.update(zip(node.outputs, results, strict=False))
    return [_read(value, values) for value in body.outputs]


def _run_loop(body: ir.Graph, operands: list[Any], outer: Values) -> list[Any]:
    trips, goes_on, *carried = operands
    goes_on = torch.tensor(True) if goes_on is None else goes_on
    scanned = []
    for trip in count() if trips is None else range(int(trips)):
        if not goes_on:
            break
        goes_on, *results = _run_body(body, [torch.tensor(trip), goes_on, *carried], outer)
        carried, row = results[: len(carried)], results[len(carried) :]
        scanned.append(row)
    return [*carried, *(torch.stack(column) for column in zip(*scanned, strict=True))]
