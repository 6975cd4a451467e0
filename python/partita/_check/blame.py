"""Finds the first call of the module whose nodes in the graph compute something else.

Both sides run again, and note each call's results and the gradients that it gives its operands.
A call agrees if each of those is among its nodes', so no table of which is which is needed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from partita._check.compare import gradient_distance, size, tolerances_of, value_distance
from partita._check.run_graph import Values, compute, run_graph
from partita._check.run_module import backward, borrowed
from partita._check.trial import Trial, widened
from partita._origins import Origins, describe
from partita._tensors import named_tensors
from partita._trace import PREFIX

# A larger tensor is noted as this many sums.
_MAX_NOTED = 1 << 16

Noted = dict[Node, list[Tensor]]


@dataclass
class _Notes:
    trial: Trial
    values: Noted = field(default_factory=lambda: defaultdict(list))
    gradients: Noted = field(default_factory=lambda: defaultdict(list))

    def value(self, call: Node, x: Any) -> None:
        if isinstance(x, Tensor):
            self.values[call].append(self._brief(x))

    def operand(self, call: Node, x: Any) -> Any:
        """A view for this call alone, so that its share of the gradient shows."""
        if not isinstance(x, Tensor) or not x.requires_grad or not torch.is_grad_enabled():
            return x
        own = x.view_as(x)
        own.register_hook(partial(self._gradient, call))
        return own

    def _gradient(self, call: Node, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients[call].append(self._brief(gradient))

    def _brief(self, x: Tensor) -> Tensor:
        x = x.detach().to_dense()
        if x.numel() <= _MAX_NOTED:
            return x.clone()
        flat = x.where(~self.trial.is_masked(x), 0).flatten()
        return flat[: len(flat) // _MAX_NOTED * _MAX_NOTED].view(-1, _MAX_NOTED).sum(0)


def blame(trial: Trial, graph: ir.Graph, origins: Origins, seed: Tensor | None) -> str | None:
    """None if the graph does all that the trace does."""
    want, got = _run_trace(trial, seed), _run_graph(trial, graph, origins, seed)
    limits = tolerances_of(trial)
    calls = list(trial.trace.program.graph.nodes)

    def near_value(a: Tensor, b: Tensor) -> bool:
        return value_distance(a, b, trial) <= limits.value * size(b, trial)

    def near_gradient(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and gradient_distance(a, b) <= limits.gradient * size(b)

    if call := _first(calls, got.values, want.values, near_value):
        return f"the result of {describe(call)}"
    reached = {call: got.gradients[call] for call in got.values}
    if call := _first(calls[::-1], reached, want.gradients, near_gradient):
        return f"the gradient of {describe(call)}"
    return None


def _first(
    calls: list[Node], got: Noted, want: Noted, near: Callable[[Tensor, Tensor], bool]
) -> Node | None:
    for call in calls:
        for right in want.get(call, []) if call in got else []:
            # Zeros may be left out.
            if not any(near(x, right) for x in got[call] or [torch.zeros_like(right)]):
                return call
    return None


def _run_trace(trial: Trial, seed: Tensor | None) -> _Notes:
    notes, leaves, program = _Notes(trial), trial.leaves(), trial.trace.program

    class Noting(Interpreter):  # type: ignore[misc, unused-ignore]
        def run_node(self, call: Node) -> Any:
            schema = getattr(call.target, "_schema", None)
            if schema is None:
                return super().run_node(call)
            shared = {node: self.env[node] for node in call.all_input_nodes}
            # What changes a tensor in place, or a view of it, is spread over other calls' nodes.
            if not any(argument.alias_info for argument in schema.arguments):
                self.env.update({node: notes.operand(call, x) for node, x in shared.items()})
            result = super().run_node(call)
            self.env.update(shared)
            notes.value(call, result[0] if isinstance(result, tuple) else result)
            return result

    with borrowed(trial, leaves):
        held = {PREFIX + name: x for name, x in named_tensors(trial.trace.module).items()}
        inputs = iter(trial.inputs.values())
        arguments = [
            held[spec.target]
            if spec.target in held
            else widened(program.constants[spec.target] if spec.target else next(inputs)).clone()
            for spec in program.graph_signature.input_specs
        ]
        (output,) = Noting(program.graph_module).run(*arguments)
        if seed is not None:
            backward([output], [seed], leaves)
    return notes


def _run_graph(trial: Trial, graph: ir.Graph, origins: Origins, seed: Tensor | None) -> _Notes:
    notes, leaves = _Notes(trial), trial.leaves()
    views: dict[ir.Value, Any] = {}
    current: Node | None = None

    def step(node: ir.Node, operands: list[Any], outer: Values) -> Sequence[Any]:
        nonlocal current
        call = origins.get(node)
        if call is None:
            return compute(node, operands, outer)
        if call is not current:
            views.clear()
            current = call
        for i, value in enumerate(node.inputs):
            if value is not None and origins.get(value.producer()) is not call:
                if value not in views:
                    views[value] = notes.operand(call, operands[i])
                operands[i] = views[value]
        results = compute(node, operands, outer)
        for result in results:
            notes.value(call, result)
        return results

    with torch.enable_grad():
        (output,) = run_graph(graph, trial.inputs | leaves, step=step)
        if seed is not None and output.shape == seed.shape:
            backward([output], [seed], leaves)
    return notes
