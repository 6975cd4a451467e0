"""What the module and its graph are both run on."""

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from partita import _batch
from partita._trace import PREFIX, Trace

# A backward pass may keep as many bytes as the weights have, and this many in any case.
_LEAST_BUDGET = 1 << 30
# Large enough that a backward pass which clips its gradient shows it.
_SEED_SCALE = 1024
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(frozen=True)
class Trial:
    trace: Trace
    inputs: dict[str, Tensor]
    watched: dict[str, Tensor]  # The parameters whose gradients are compared, in order of use.
    rows: int
    has_halves: bool

    def leaves(self) -> dict[str, Tensor]:
        return {name: x.detach().requires_grad_() for name, x in self.watched.items()}

    def is_masked(self, x: Tensor) -> Tensor:
        """The number that masks a score depends on the type, and would drown the others."""
        return x < (-6e4 if self.has_halves else -1e8)

    def seed_for(self, x: Tensor) -> Tensor:
        """The gradient that a backward pass from `x` starts with."""
        seed = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        return seed.mul_(_SEED_SCALE).masked_fill_(self.is_masked(x) | ~x.isfinite(), 0)


def plan_trial(trace: Trace, graph: ir.Graph) -> Trial:
    """Where memory is short it takes two rows, and watches only the parameters nearest the end."""
    parameters = dict(trace.module.named_parameters(remove_duplicate=False))
    firsts = {id(p): name for name, p in trace.module.named_parameters()}
    budget = max(_LEAST_BUDGET, sum(parameters[name].nbytes for name in firsts.values()))
    rows = len(next(iter(trace.example.inputs.values())))
    costs = _costs(trace.program, rows)
    if max(costs.values(), default=0) > budget and not _batch.is_asked_about(trace.program):
        rows = _batch.LEAST_ROWS
        costs = _costs(trace.program, rows)
    by_name: dict[str, float] = {}
    for name, cost in costs.items():
        if parameters[name].requires_grad and parameters[name].is_floating_point():
            by_name.setdefault(firsts[id(parameters[name])], cost)
    generator = torch.Generator().manual_seed(0)
    return Trial(
        trace,
        {name: x[:rows] for name, x in trace.example.inputs.items()},
        {n: _telling(parameters[n], generator) for n, cost in by_name.items() if cost <= budget},
        rows,
        has_halves=any(value and value.dtype in _HALVES for node in graph for value in node.inputs)
        or graph.outputs[0].dtype in _HALVES,
    )


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _telling(parameter: Tensor, generator: torch.Generator) -> Tensor:
    """Zeros, as of a new adapter or head, would hide all that lies before them."""
    x = widened(parameter.detach())
    return x if x.any() else (1 + torch.rand(x.shape, generator=generator)).to(x) / 32


def _costs(program: ExportedProgram, rows: int) -> dict[str, float]:
    """For each parameter in order of use, the bytes of a backward pass that reaches it."""
    names = program.graph_signature.inputs_to_parameters
    total = 0.0
    costs: dict[str, float] = {}
    for call in reversed(program.graph.nodes):
        if call.op != "call_function":
            continue
        parameters = [node for node in call.all_input_nodes if node.name in names]
        # A parameter has a gradient on either side, and may have a wider copy.
        total += 4 * (_kept_elements(call, rows) + 3 * sum(_count(p, rows) for p in parameters))
        for node in parameters:
            name = names[node.name].removeprefix(PREFIX)
            costs.pop(name, None)
            costs[name] = total
    return dict(reversed(costs.items()))


def _kept_elements(call: Node, rows: int) -> float:
    if getattr(call.target, "is_view", False):
        return 0
    if call.target is torch.ops.aten.scaled_dot_product_attention.default:
        query, key = (node.meta["val"].shape for node in call.args[:2])
        return _count(call, rows) + 4 * _product([*query[:-1], key[-2]], rows)
    return _count(call, rows)


def _count(node: Node, rows: int) -> float:
    values = pytree.tree_leaves(node.meta.get("val"))
    return sum(_product(x.shape, rows) for x in values if isinstance(x, Tensor))


def _product(shape: Any, rows: int) -> float:
    return math.prod(float(_batch.value_at(extent, rows)) for extent in shape)
