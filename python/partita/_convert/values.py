"""A traced computation: operators as in ONNX, with shapes in the batch and the sequence."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

# An int, or a torch.SymInt.
Size = Any

# These have no operator in the file. Each of the first two has a `name`. What is REFUSED has a
# `reason`, which counts only if the logits need that value.
INPUT, PARAMETER, REFUSED, COMPLEX = "Input", "Parameter", "Refused", "Complex"
# These become one operator or a few. SIZES holds `numbers` that follow from the inputs' shape.
SIZES, STOP, TOP_INDICES = "Sizes", "Stop", "TopIndices"

IDS, POSITIONS, STARTS = "input_ids", "position_ids", "document_starts"
DOMAIN = "partita"


@dataclass(eq=False)
class Value:
    """One result of one operator. Axes count from the end, and shapes are not operands."""

    op: str
    inputs: tuple["Value | None", ...]
    shape: tuple[Size, ...]
    dtype: torch.dtype
    module: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_wide: bool = False  # The code computes it in float32, whatever the type of the model.
    order: int = field(init=False, default_factory=count().__next__)
    has_gradient: bool = field(init=False)

    def __post_init__(self) -> None:
        self.shape = tuple(map(plain, self.shape))
        flows = self.op != STOP and (self.dtype.is_floating_point or self.dtype.is_complex)
        behind = any(x.has_gradient for x in self.operands)
        self.has_gradient = flows and (behind or self.attributes.get("trained", False))

    @property
    def operands(self) -> list["Value"]:
        return [x for x in self.inputs if x is not None]


@dataclass(frozen=True)
class Formula:
    """An attribute that is a function of single numbers, such as the experts' activation."""

    inputs: tuple[Value, ...]
    result: Value


def upstream(outputs: Iterable[Value]) -> list[Value]:
    """The outputs and all that they are made from, in the order in which they were computed."""
    found = set(outputs)
    waiting = list(found)
    while waiting:
        for operand in waiting.pop().operands:
            if operand not in found:
                found.add(operand)
                waiting.append(operand)
    return sorted(found, key=lambda value: value.order)


def reached_by_gradient(output: Value) -> set[Value]:
    reached = {output}
    for value in reversed(upstream([output])):
        if value in reached:
            reached.update(x for x in value.operands if x.has_gradient)
    return reached


def formula(size: Size) -> Any:
    """An int or an expression of sympy, which can be compared without fixing the size."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def plain(size: Size) -> Size:
    number = formula(size)
    return number if isinstance(number, int) else size


def is_open(size: Size) -> bool:
    return not isinstance(formula(size), int)


def same(a: Iterable[Size], b: Iterable[Size]) -> bool:
    """Whether two shapes are equal for every batch and sequence."""
    return [*map(formula, a)] == [*map(formula, b)]


def uniform(value: Value) -> Any:
    """The number that all elements plainly are, or None."""
    while value.op in ("Expand", "Reshape", "Cast"):
        value = value.operands[0]
    is_number = value.op == "Constant" and value.shape == ()
    return value.attributes["value"].item() if is_number else None
