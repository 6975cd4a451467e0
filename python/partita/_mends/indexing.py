"""Masks, scatters and reductions by groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from partita._mends.registry import aten, mends, zero_with_slope


def _cut_to(source: Tensor, index: Tensor) -> Tensor:
    """PyTorch reads a corner of a source that is larger than the index. ONNX takes none such."""
    for axis, (have, need) in enumerate(zip(source.shape, index.shape, strict=False)):
        if isinstance(have, int) and isinstance(need, int) and have > need:
            source = source.narrow(axis, 0, need)
    return source


@mends(aten.scatter.src)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter(dim, index, _cut_to(source, index))


@mends(aten.scatter_add.default)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_add(dim, index, _cut_to(source, index))


@mends(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """The exporter takes a group's last member for its mean."""
    source = _cut_to(source, index)
    if reduce == "prod" or x.dim() == 0:
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)

    def by_group(values: Tensor) -> Tensor:
        return torch.zeros_like(x).scatter_add(dim, index, values)

    members = by_group(torch.ones_like(source))
    own = x if include_self else torch.where(members > 0, 0, x)
    if reduce == "sum":
        return own + by_group(source)
    if reduce == "mean":
        total, count = own + by_group(source), members + 1 if include_self else members.clamp_min(1)
        return total / count if x.is_floating_point() else total // count

    start = x.detach() if include_self else x.detach().scatter(dim, index, source.detach())
    best = start.scatter_reduce(dim, index, source.detach(), reduce)
    if not x.is_floating_point():
        return best
    # Among the equals that share the gradient, PyTorch counts `x` even where it is not included.
    own_wins, wins = (x == best).to(x.dtype), (source == best.gather(dim, index)).to(x.dtype)
    share = 1 / (own_wins + by_group(wins))
    shared = by_group(zero_with_slope(source, wins * share.gather(dim, index)))
    return best + shared + zero_with_slope(own, own_wins * share)


@mends(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    along = index.view([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())])
    each = along.long().expand(source.shape)
    return x.scatter_reduce(dim, each, source, reduce, include_self=include_self)


@mends(aten.index_put.default)
def _assign(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """x[mask] = value, without a list of the mask's places, whose length depends on the data."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool:
        return NotImplemented
    first, mask = given[0]
    trailing = x.dim() - first - mask.dim()
    if values.dim() > trailing:
        return NotImplemented
    mask = mask.view([*mask.shape, *[1] * trailing])
    return torch.where(mask, x + values if accumulate else values.to(x.dtype), x)


@mends(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape), x)


@mends(aten.isin.Tensor_Tensor)
def _is_in(x: Tensor, among: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Any:
    found = (x.unsqueeze(-1) == among.flatten()).any(-1)
    return ~found if invert else found


@mends(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter multiplies by a mask, so that one infinity makes a column NaN."""
    if not x.is_floating_point():
        return NotImplemented
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = (torch.arange(extent, device=x.device) for extent in x.shape[-2:])
    return torch.where(rows[:, None] + offset == columns, x, 0).diagonal(offset, -2, -1)


@mends(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The exporter does not broadcast."""
    return aten.copy.default(x, source.expand(x.shape))


@mends(aten.squeeze.dim)
def _squeeze(x: Tensor, dim: int) -> Any:
    """PyTorch leaves a longer dimension alone, where ONNX fails."""
    extent = x.shape[dim] if x.dim() else 1
    return NotImplemented if isinstance(extent, int) and extent == 1 else aten.alias.default(x)
