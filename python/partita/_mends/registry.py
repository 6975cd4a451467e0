"""The table of mends, and what they share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

Mend = Callable[..., Any]
_Function = TypeVar("_Function", bound=Mend)

aten: Any = torch.ops.aten

_MENDS: dict[Any, Mend] = {}


def mends(*operators: Any) -> Callable[[_Function], _Function]:
    """The exporter's own form serves where the mend gives NotImplemented, and inside the mend."""

    def register(function: _Function) -> _Function:
        _MENDS.update(dict.fromkeys(operators, function))
        return function

    return register


def with_mends(decompositions: Mapping[Any, Mend]) -> dict[Any, Mend]:
    mended = {key: _ahead_of(decompositions.get(key), mend) for key, mend in _MENDS.items()}
    return {**decompositions, **mended}


def _ahead_of(original: Mend | None, mend: Mend) -> Mend:
    inside = False

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if not inside:
            inside = True
            try:
                result = mend(*args, **kwargs)
            finally:
                inside = False
            if result is not NotImplemented:
                return result
        return original(*args, **kwargs) if original else NotImplemented

    return decompose


def zero_with_slope(x: Tensor, slope: Tensor) -> Tensor:
    """Zeros whose derivative by `x` is `slope`. They give a detached value its gradient."""
    return torch.where(x.isfinite(), x - x.detach(), 0) * slope.detach()


def root(x: Tensor, degree: float) -> Tensor:
    """Its slope at 0 is infinite, but PyTorch takes that of a norm or a deviation there as 0."""
    is_zero = x == 0
    usable = torch.where(is_zero, 1, x)
    return torch.where(is_zero, 0, usable.sqrt() if degree == 2 else usable ** (1 / degree))
