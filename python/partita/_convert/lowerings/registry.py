"""The table of lowerings, and what they share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from partita._convert.recorder import WIDE, alias, apply, kind_of, number, read
from partita._convert.values import Size, formula, same

_Function = TypeVar("_Function", bound=Callable[..., Any])

# By the operator's name in ATen. One function serves all its overloads.
LOWERINGS: dict[str, Callable[..., Any]] = {}

_KINDS = [torch.bool, torch.int64, torch.float32, torch.complex64]


def lowers(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def shape_of(x: Tensor) -> list[Size]:
    return list(read(x).shape)


def from_end(dim: int, x: Tensor) -> int:
    return dim - x.dim() if dim >= 0 else dim


def with_extent(x: Tensor, axis: int, extent: Size) -> list[Size]:
    shape = shape_of(x)
    shape[axis] = extent
    return shape


def cast(x: Any, dtype: torch.dtype) -> Tensor:
    """Takes a tensor or a number."""
    if dtype == WIDE:
        return alias(cast(x, torch.float32), is_wide=True)
    dtype = kind_of(dtype)
    if not isinstance(x, Tensor):
        return number(x, dtype)
    return x if x.dtype == dtype else apply("Cast", [x], shape_of(x), dtype)


def common_kind(*operands: Any) -> torch.dtype:
    def kind(x: Any) -> torch.dtype:
        if isinstance(x, Tensor):
            return x.dtype
        if isinstance(x, bool):
            return torch.bool
        return torch.int64 if isinstance(x, int | torch.SymInt) else torch.float32

    return max(map(kind, operands), key=_KINDS.index)


def require_equal(a: Size, b: Size) -> None:
    if not same([a], [b]) and a != b:
        raise ValueError(f"the extents {a} and {b} do not match")


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, -len(shape)):
            if formula(extent) == 1 or same([extent], [result[axis]]):
                continue
            if formula(result[axis]) == 1:
                result[axis] = extent
            elif extent != result[axis] and extent != 1:  # This holds for some lengths only.
                require_equal(result[axis], 1)
                result[axis] = extent
    return result


def arange(count: Size) -> Tensor:
    return apply("Range", [], [count], torch.int64)
