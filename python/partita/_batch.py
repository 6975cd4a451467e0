"""Makes sure that a trace holds for every batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from partita._errors import Error

# Tracing takes every open dimension to be at least this.
LEAST_ROWS = 2
# Larger bounds are those of kernels' indices.
_MOST_ROWS = 1 << 20


def refuse_fixed(program: ExportedProgram, names: list[str]) -> None:
    for name, rows in zip(names, _batches(program), strict=True):
        if isinstance(rows, int) or rows.node.expr.is_number:
            raise Error(
                f"the module fixes the batch of '{name}' at {rows}; where it needs the batch, "
                "write x.shape[0], not a number or int(x.shape[0]), and do not loop over the rows"
            )


def refuse_branches(
    program: ExportedProgram,
    example: list[Tensor],
    record: Callable[[list[Tensor]], ExportedProgram],
) -> None:
    """Traces again on the other side of each question that the module asked about its batch."""
    for rows in _other_batches(program):
        try:
            other = record([x.new_empty(rows, *x.shape[1:]) for x in example])
        except (AssertionError, ValueError):  # The module itself takes no such batch.
            continue
        if _calls(other, rows) != _calls(program, rows):
            raise branch_error(len(example[0]), rows)


def branch_error(rows: int, other_rows: int) -> Error:
    return Error(
        f"the module branches on its batch: it computes one thing for {rows} rows and another for "
        f"{other_rows}, and a graph holds only one; keep the branch that you train with"
    )


def is_asked_about(program: ExportedProgram) -> bool:
    return bool(_other_batches(program))


def value_at(number: Any, rows: int) -> Any:
    """A size or a condition of the trace, for a batch of `rows`."""
    expression = number.node.expr if hasattr(number, "node") else number
    if not hasattr(expression, "free_symbols"):
        return expression
    return expression.subs(dict.fromkeys(expression.free_symbols, rows))


def _batches(program: ExportedProgram) -> list[Any]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [values[name].shape[0] for name in program.graph_signature.user_inputs]


def _other_batches(program: ExportedProgram) -> list[int]:
    """One for each other set of answers to those questions."""
    batches = _batches(program)
    questions = [guard.expr for guard in batches[0].node.shape_env.guards]
    ranges = program.range_constraints.values()
    bounds = [end for allowed in ranges for end in (allowed.lower, allowed.upper)]
    bounds += [atom for question in questions for atom in question.atoms()]
    near = {abs(int(bound)) + step for bound in bounds if bound.is_Integer for step in (-1, 0, 1)}
    found: dict[tuple[bool, ...], int] = {}
    for rows in sorted({*range(LEAST_ROWS, 10), *near}):
        if LEAST_ROWS <= rows <= _MOST_ROWS:
            found.setdefault(tuple(bool(value_at(q, rows)) for q in questions), rows)
    return [rows for answers, rows in found.items() if not all(answers)]


def _calls(program: ExportedProgram, rows: int) -> list[Any]:
    """What the program computes for `rows`, whether a size is open in it or a number."""
    places: dict[Node, int] = {}

    def operand(node: Node) -> Any:
        return ("tensor", places[node]) if node in places else value_at(node.meta.get("val"), rows)

    calls = []
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op == "output" or isinstance(value, Tensor | tuple | list):
            name = node.name if node.op == "placeholder" else str(node.target)
            calls.append((name, map_arg((node.args, node.kwargs), operand)))
            places[node] = len(places)
    return calls
