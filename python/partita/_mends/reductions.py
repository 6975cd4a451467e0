"""Reductions, norms and distances."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partita._mends.registry import aten, mends, root, zero_with_slope

Dims = Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    return list(dim or range(x.dim()))


def _widened(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """PyTorch converts before it reduces, and counts booleans as int64."""
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _convert_first(operator: Any, x: Tensor, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    if dtype is None and x.is_floating_point():
        return NotImplemented
    result = operator(_widened(x, dtype), *args, **kwargs)
    return result if dtype is None else result.to(dtype)


_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.cumsum.default)
for _operator in (*_SUMS, aten.prod.default, aten.prod.dim_int):
    mends(_operator)(partial(_convert_first, _operator))


@mends(aten.mean.dim)
def _mean(x: Tensor, dim: Dims, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dim and dtype is None:
        return NotImplemented
    return _widened(x, dtype).mean(_axes(x, dim), keepdim)


def _over_all_by_default(operator: Any, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Any:
    return NotImplemented if dim else operator(x, _axes(x, dim), keepdim)


for _operator in (aten.amax.default, aten.amin.default):
    mends(_operator)(partial(_over_all_by_default, _operator))


def _place_of_best(operator: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The exporter drops `keepdim` without `dim`."""
    return operator(x).view([1] * x.dim()) if dim is None and keepdim else NotImplemented


for _operator in (aten.argmax.default, aten.argmin.default):
    mends(_operator)(partial(_place_of_best, _operator))


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@mends(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The first of equal values takes the gradient, which ONNX's ReduceMax would share out."""
    if x.dim() == 0 or not x.is_floating_point():
        return NotImplemented
    return _picked(x, dim, x.argmax(dim, True), keepdim)


@mends(aten.min.dim)
def _min(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if x.dim() == 0 or not x.is_floating_point():
        return NotImplemented
    return _picked(x, dim, x.argmin(dim, True), keepdim)


@mends(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK is always stable."""
    return aten.sort.default(x, dim, descending)


@mends(aten.kthvalue.default)
def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _picked(x, dim, x.sort(dim)[1].narrow(dim, k - 1, 1), keepdim)


@mends(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)


@mends(aten.median.default)
def _median_of_all(x: Tensor) -> Tensor:
    middle = _median(x.detach().flatten(), 0)[0]
    if not x.is_floating_point():
        return middle
    ties = (x == middle).to(x.dtype)
    return middle + zero_with_slope(x, ties / ties.sum()).sum()


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """In steps that double. `combine` takes the earlier operand first."""
    if x.dim() == 0 or not isinstance(length := x.shape[dim], int):
        return NotImplemented
    for step in (1 << power for power in range((length - 1).bit_length())):
        rest = combine(x.narrow(dim, 0, length - step), x.narrow(dim, step, length - step))
        x = torch.cat([x.narrow(dim, 0, step), rest], dim)
    return x


@mends(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    """The exporter subtracts one maximum, under which the early sums vanish."""
    return _scan(torch.logaddexp, x, dim)


@mends(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    return _scan(torch.mul, _widened(x, dtype), dim)


def _running_best(pick: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """The last of equal values takes the gradient."""
    best = _scan(pick, x.detach(), dim)
    if best is NotImplemented:
        return best
    places = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    return _picked(x, dim, _scan(torch.maximum, torch.where(x == best, places, 0), dim), True)


mends(aten.cummax.default)(partial(_running_best, torch.maximum))
mends(aten.cummin.default)(partial(_running_best, torch.minimum))


@mends(aten.var_mean.correction)
def _var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = _axes(x, dim)
    mean = x.mean(axes, True)
    deviations = x - mean
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    variance = (deviations * deviations).sum(axes, keepdim) / count
    return variance, mean.view(variance.shape)


@mends(aten.std_mean.correction)
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return root(variance, 2), mean


mends(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
mends(aten.std.correction)(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@mends(aten.linalg_vector_norm.default)
def _norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    """The exporter drops `keepdim` without `dim`, and its slope at 0 is finite for few orders."""
    x, axes = _widened(x, dtype), _axes(x, dim)
    if ord <= 0 or ord in (1, 2, math.inf):
        return aten.linalg_vector_norm.default(x, ord, axes, keepdim)
    return root(root(x.abs(), 1 / ord).sum(axes, keepdim), ord)


@mends(aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@mends(aten._euclidean_dist.default)
def _euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1, True) + (b * b).sum(-1).unsqueeze(-2) - 2 * a @ b.transpose(-1, -2)
    return root(squares.relu(), 2)


@mends(aten._pdist_forward.default)
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    """Pair k is of the row that has `starts[row] <= k`, and of a later one."""
    rows = torch.arange(count := x.shape[0], device=x.device)
    starts = rows * (2 * count - 1 - rows) // 2
    pairs = torch.arange(count * (count - 1) // 2, device=x.device)
    first = (starts <= pairs[:, None]).sum(1) - 1
    return torch.linalg.vector_norm(x[first] - x[pairs - starts[first] + first + 1], p, -1)
