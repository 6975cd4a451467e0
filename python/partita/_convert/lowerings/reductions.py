"""Operators that work along axes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import (
    LOWERINGS,
    arange,
    cast,
    from_end,
    lowers,
    shape_of,
    with_extent,
)
from partita._convert.recorder import RECORDING, apply, read, refused
from partita._convert.sizes import LONGEST
from partita._convert.values import POSITIONS, TOP_INDICES, Size, is_open


def _reduce(
    op: str, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = cast(x, dtype or (torch.int64 if x.dtype == torch.bool else x.dtype))
    if x.dim() == 0:
        return x.clone()
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    axes = sorted(from_end(d, x) for d in dims)
    extents = enumerate(shape_of(x), -x.dim())
    shape = [1 if axis in axes else n for axis, n in extents if keepdim or axis not in axes]
    return apply(op, [x], shape, x.dtype, axes=axes, keepdims=int(keepdim))


def _truth(op: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return cast(_reduce(op, cast(x, torch.bool), dim, keepdim), torch.bool)


def _top_indices(x: Tensor, k: Size, dim: int, largest: bool) -> Tensor:
    axis = from_end(dim, x)
    if k > shape_of(x)[axis]:
        raise ValueError(f"there are no {k} elements to choose")
    scores = cast(x, torch.int64) if x.dtype == torch.bool else x
    shape = with_extent(x, axis, k)
    return apply(TOP_INDICES, [scores], shape, torch.int64, axis=axis, largest=int(largest))


@lowers("topk")
def _topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = _top_indices(x, k, dim, largest)
    return x.gather(dim, indices), indices


@lowers("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _topk(x, shape_of(x)[dim], dim, descending)


def _arg_best(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x, axis = (x.flatten(), 0) if dim is None else (x, dim)
    index = _top_indices(x, 1, axis, largest)
    return index if keepdim else index.squeeze(axis)


def _best(largest: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return x.maximum(dim) if largest else x.minimum(dim)
    if dim is not None:
        return tuple(y if keepdim else y.squeeze(dim) for y in _topk(x, 1, dim, largest))
    if largest and read(x).attributes.get("name") == POSITIONS:
        # Rotary scaling asks how long the text is. No row may affect another, so the length says.
        return cast(RECORDING.get().sizes.sequence - 1, torch.int64)
    return cast(_reduce("ReduceMax" if largest else "ReduceMin", x), x.dtype)


@lowers("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = cast(x, dtype or (torch.int64 if x.dtype == torch.bool else x.dtype))
    return apply("CumSum", [x], shape_of(x), x.dtype, axis=from_end(dim, x))


@lowers("cummax")
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each round doubles how far back an element has looked."""
    extent = shape_of(x)[dim]
    for power in range(((LONGEST if is_open(extent) else extent) - 1).bit_length()):
        earlier = x.index_select(dim, (arange(extent) - (1 << power)).clamp_min(0))
        x = torch.where(x >= earlier, x, earlier)
    return x, refused(shape_of(x), torch.int64, "partita has no operator for cummax's indices")


def _softmax(op: str, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = cast(x, dtype or x.dtype)
    return apply(op, [x], shape_of(x), x.dtype, axis=from_end(dim, x))


@lowers("linalg_vector_norm")
def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return _reduce(f"ReduceL{int(ord)}", x, dim, keepdim) if ord in (1, 2) else NotImplemented


@lowers("var")
def _var(x: Tensor, *arguments: Any, correction: Any = None, keepdim: bool = False) -> Tensor:
    if arguments and isinstance(arguments[0], bool):
        arguments = (None, *arguments)
    defaults: tuple[Any, ...] = (None, 1 if correction is None else correction, keepdim)
    dim, lost, keepdim = (*arguments, *defaults[len(arguments) :])
    deviations = x - _reduce("ReduceMean", x, dim, True)
    mean = _reduce("ReduceMean", deviations * deviations, dim, keepdim)
    count = x.numel() // mean.numel()
    return mean * count / (count - lost) if lost else mean


LOWERINGS["std"] = lambda *arguments, **settings: _var(*arguments, **settings).sqrt()
LOWERINGS["softmax"] = LOWERINGS["_softmax"] = partial(_softmax, "Softmax")
LOWERINGS["log_softmax"] = LOWERINGS["_log_softmax"] = partial(_softmax, "LogSoftmax")
for _name in "Sum", "Mean", "Prod", "LogSumExp":
    LOWERINGS[_name.lower()] = partial(_reduce, f"Reduce{_name}")
for _name, _logical in ("max", "any"), ("min", "all"):
    LOWERINGS[_name] = partial(_best, _name == "max")
    LOWERINGS[f"arg{_name}"] = partial(_arg_best, _name == "max")
    LOWERINGS[f"a{_name}"] = partial(_reduce, f"Reduce{_name.title()}")
    LOWERINGS[_logical] = partial(_truth, f"Reduce{_name.title()}")
