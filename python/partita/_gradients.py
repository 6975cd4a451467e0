"""Finds where a module's gradient is not the derivative of its output, which ONNX cannot say."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from partita._errors import Error, some_of


def custom_backwards(output: Tensor) -> list[str]:
    """The hand-written backward passes that the output's gradient goes through."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return sorted({type(step).__name__ for step in seen if isinstance(step, BackwardCFunction)})


def refuse_stopped_gradients(program: ExportedProgram, trained: dict[str, str]) -> None:
    """`trained` gives the names of the parameters that train, by their names in the program."""
    reached = upstream([program.graph.output_node()])
    stops = [node for node in program.graph.nodes if node in reached and _stops_gradient(node)]
    targets = program.graph_signature.inputs_to_parameters
    names = {targets.get(node.name) for node in upstream(stops)}
    if behind := [name for target, name in trained.items() if target in names]:
        raise Error(
            f"detach() or no_grad() stops a gradient on its way to {some_of(behind)}, which ONNX "
            "cannot say; call requires_grad_(False) on those parameters if they are not to train, "
            "or else take it out"
        )


def _stops_gradient(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return not node.args[0]
    return node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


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
    for source in node.all_input_nodes[: 1 if operator.endswith("_as") else None]:
        values = pytree.tree_leaves(source.meta.get("val"))
        if any(isinstance(value, Tensor) and value.is_floating_point() for value in values):
            yield source
