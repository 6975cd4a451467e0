"""The open batch and sequence, and the lengths for which a trace holds."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from partita._convert.values import Size, formula, is_open
from partita._errors import Error

# Up to here a float32 tells all positions apart.
LONGEST = 1 << 24
_TRACED_ROWS = 3
_TRIED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 64, 1 << 12, 1 << 20)
_TRIED_LENGTHS = 1 << 20

# By the names of sympy's classes.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Mod": np.mod,
    "FloorDiv": np.floor_divide,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "And": np.logical_and,
    "Or": np.logical_or,
}
_SYNONYMS = {"PythonMod": "Mod", "CleanDiv": "FloorDiv"}


def fold(expression: Any, leaf: Callable[[Any], Any], join: Callable[[str, Any, Any], Any]) -> Any:
    """Computes a size or a condition from its ints and symbols, by binary operations."""
    if isinstance(expression, int) or expression.is_Integer:
        return leaf(int(expression))
    if expression.is_Symbol:
        return leaf(expression)
    name, operands = type(expression).__name__, expression.args
    if name == "Pow" and operands[1].is_Integer and operands[1] > 0:
        name, operands = "Mul", [operands[0]] * int(operands[1])
    elif name.endswith("ToInt") and type(operands[0]).__name__ == "IntTrueDiv":
        top, bottom = operands[0].args
        name, operands = "FloorDiv", [top + bottom - 1 if name == "CeilToInt" else top, bottom]
    name = _SYNONYMS.get(name, name)
    if name not in _OPERATIONS:
        raise Error(f"its code needs the size {expression}, which a graph cannot compute")
    return reduce(lambda a, b: join(name, a, b), (fold(x, leaf, join) for x in operands))


class Sizes:
    """PyTorch notes each question that code asks about them, with the answer that it gave."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._questions = ShapeEnv()
        self.batch = self._open("batch", _TRACED_ROWS)
        self.sequence = self._open("sequence", length) if length > 1 else 1
        self.symbols = formula(self.batch), formula(self.sequence)

    def _open(self, name: str, example: int) -> Size:
        symbol = self._questions.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._questions.create_symintnode(symbol, hint=example)

    def counts_tokens(self, size: Size) -> bool:
        return isinstance(size, torch.SymInt) and self.symbols[1] in size.node.expr.free_symbols

    def at(self, size: Size, length: int) -> int:
        """In a batch of one row."""
        return int(self._answers(formula(size), 1, length))

    def lengths(self) -> range:
        """The longest run of lengths, around the traced one, at which all answers are the same."""
        if not is_open(self.batch):
            raise Error("its code loops over the rows of a batch")
        if self.length > 1 and not self._questions.guards:
            return range(2, LONGEST + 1)
        tried = np.arange(max(_TRIED_LENGTHS, self.length) + 2)
        holds = (tried > 1) & (tried < tried[-1]) if self.length > 1 else tried == 1
        for guard in self._questions.guards:
            has_rows = self.symbols[0] in guard.expr.free_symbols
            for rows in _TRIED_ROWS if has_rows else _TRIED_ROWS[:1]:
                try:
                    holds &= self._answers(guard.expr, rows, tried)
                except Error:
                    if has_rows:
                        raise
                    holds &= tried == self.length
        if not holds[self.length]:
            raise Error("its code computes different things for different batches")
        breaks = np.flatnonzero(~holds)
        after = int(np.searchsorted(breaks, self.length))
        return range(int(breaks[after - 1]) + 1, int(breaks[after]))

    def _answers(self, question: Any, rows: int, lengths: Any) -> Any:
        def leaf(x: Any) -> Any:
            return x if isinstance(x, int) else rows if x == self.symbols[0] else lengths

        with np.errstate(divide="ignore"):
            return fold(question, leaf, lambda name, a, b: _OPERATIONS[name](a, b))
