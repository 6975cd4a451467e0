"""Finds where a module's gradient is not the derivative of its output."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from partita._errors import Error


def custom_backwards(output: Tensor) -> set[str]:
    """The hand-written backward passes that the output's gradient goes through."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return {type(step).__name__ for step in seen if isinstance(step, BackwardCFunction)}


def detach_results_of_no_grad(program: ExportedProgram) -> None:
    """The exporter forgets `no_grad()`, but passes `detach()` on to be translated."""
    for part in program.graph_module.modules():
        for block in filter(_is_no_grad, list(part.graph.nodes)):
            for result in filter(_holds_floats, list(block.users)):
                readers = list(result.users)
                with part.graph.inserting_after(result):
                    stop = part.graph.call_function(torch.ops.aten.detach.default, (result,))
                stop.meta = result.meta.copy()
                for reader in readers:
                    reader.replace_input_with(result, stop)
        part.recompile()


def refuse_hidden_changes(program: ExportedProgram) -> None:
    """A change in place that autograd does not see has no equal in a graph of values."""
    changed: list[Node | None] = []
    for node in program.graph.nodes:
        if _is_no_grad(node):
            body = getattr(program.graph_module, node.args[1].target).graph
            operands: dict[Node | None, Node] = dict(
                zip(body.find_nodes(op="placeholder"), node.args[2:], strict=True)
            )
            changed += [operands.get(_changed_by(inner, past_detach=True)) for inner in body.nodes]
        elif (base := _changed_by(node)) and base.target is torch.ops.aten.detach.default:
            changed.append(base)
    parameters = program.graph_signature.inputs_to_parameters
    if any(node.name in parameters for node in upstream(list(filter(None, changed)))):
        raise Error(
            "the module changes a parameter, or a result of one, in place under no_grad() or "
            "through detach() or .data; compute a new tensor, as in x + (y - x).detach()"
        )


def _changed_by(node: Node, past_detach: bool = False) -> Node | None:
    """The tensor that a node writes to, or to a view of."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return None
    while schema and schema.returns and schema.returns[0].alias_info:
        if node.target is torch.ops.aten.detach.default and not past_detach:
            break
        node = node.all_input_nodes[0]
        schema = getattr(node.target, "_schema", None)
    return node


def _is_no_grad(node: Node) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


def _holds_floats(node: Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(value, Tensor) and value.is_floating_point() for value in values)


def upstream(roots: list[Node]) -> set[Node]:
    """The roots, and the nodes that their derivatives would reach if nothing stopped them."""
    seen, pending = set(roots), list(roots)
    while pending:
        found = set(_differentiable_inputs(pending.pop())) - seen
        seen |= found
        pending += found
    return seen


def _differentiable_inputs(node: Node) -> Iterator[Node]:
    operator = getattr(node.target, "__name__", "").partition(".")[0]
    # Such operators read only the shape or the type of an operand.
    if operator.startswith("new_") or operator.endswith("_like"):
        return
    yield from filter(
        _holds_floats, node.all_input_nodes[: 1 if operator.endswith("_as") else None]
    )
