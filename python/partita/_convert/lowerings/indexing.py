"""Reading and writing at places that a tensor gives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import (
    LOWERINGS,
    arange,
    broadcast,
    cast,
    from_end,
    lowers,
    shape_of,
)
from partita._convert.recorder import RECORDING, UNROUTED, apply, read
from partita._convert.values import SIZES, TOP_INDICES, Size, Value, same, uniform, upstream
from partita._errors import Error

Indices = Sequence[Tensor | None]


def _take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    shape, axis = shape_of(x), dim % x.dim()
    shape[axis : axis + 1] = shape_of(index)
    return apply("Gather", [x, index], shape, x.dtype, axis=from_end(dim, x))


LOWERINGS["index_select"] = lambda x, dim, index: _take(x, dim, index.flatten())


@lowers("embedding")
def _embedding(
    table: Tensor, ids: Tensor, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Tensor:
    if by_frequency:
        raise Error("its embedding scales gradients by how often a token occurs")
    rows = _take(table, 0, ids)
    if padding_idx < 0:
        return rows
    return torch.where((ids == padding_idx).unsqueeze(-1), rows.detach(), rows)


@lowers("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return apply("GatherElements", [x, index], shape_of(index), x.dtype, axis=from_end(dim, x))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "none") -> Tensor:
    if x.dtype == torch.bool:
        return _scatter(x.long(), dim, index, source, reduce).bool()
    updates = cast(source, x.dtype)
    if updates.dim() == 0:
        updates = updates.expand(shape_of(index))
    updates = updates[tuple(slice(extent) for extent in shape_of(index))]
    settings = {"axis": from_end(dim, x), "reduction": reduce.replace("multiply", "mul")}
    return apply("ScatterElements", [x, index, updates], shape_of(x), x.dtype, **settings)


LOWERINGS["scatter"] = _scatter
LOWERINGS["scatter_add"] = partial(_scatter, reduce="add")


def _as_tuples(x: Tensor, indices: Indices) -> tuple[list[int], Tensor, int]:
    """An order with the indexed axes first, their indices, and where PyTorch puts the result's."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Error("its code picks elements by their values, so that shapes depend on the data")
    shape = broadcast(*map(shape_of, given.values()))
    tuples = torch.stack([index.expand(shape) for index in given.values()], -1)
    are_adjacent = max(given) - min(given) + 1 == len(given)
    order = [*given, *(axis for axis in range(x.dim()) if axis not in given)]
    return order, tuples, min(given) if are_adjacent else 0


@lowers("index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    order, tuples, place = _as_tuples(x, indices)
    *outer, count = shape_of(tuples)
    if count == 1:
        return _take(x, order[0], next(index for index in indices if index is not None))
    x = x.permute(order)
    picked = apply("GatherND", [x, tuples], outer + shape_of(x)[count:], x.dtype)
    return picked.movedim(tuple(range(len(outer))), tuple(range(place, place + len(outer))))


@lowers("index_put")
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values = cast(values, x.dtype)
    *whole, mask = indices
    is_one_mask = mask is not None and mask.dtype == torch.bool and all(i is None for i in whole)
    if mask is not None and is_one_mask and values.dim() == 0:
        mask = mask.reshape(shape_of(mask) + [1] * (x.dim() - len(whole) - mask.dim()))
        return torch.where(mask, x + values if accumulate else values, x)
    order, tuples, place = _as_tuples(x, indices)
    *outer, count = shape_of(tuples)
    x = x.permute(order)
    rest = shape_of(x)[count:]
    updates = values.expand(rest[:place] + outer + rest[place:])
    updates = updates.movedim(tuple(range(place, place + len(outer))), tuple(range(len(outer))))
    reduction = "add" if accumulate else "none"
    changed = apply("ScatterND", [x, tuples, updates], shape_of(x), x.dtype, reduction=reduction)
    return changed.permute([order.index(axis) for axis in range(x.dim())])


@lowers("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    """For a loop over experts, each of which adds its results to the tokens that chose it.

    All places are listed, and `index_add` leaves out those that were not picked. The check finds
    any other use of the list.
    """
    if x.dim() == 1 and same(shape_of(x), [_choices_before(read(x)) + 1]):
        x = x[:-1]  # transformers adds a class for experts on other ranks, which none chooses.
    shape = shape_of(x)
    columns = [
        arange(extent).reshape(-1, *[1] * (len(shape) - axis - 1)).expand(shape).flatten()
        for axis, extent in enumerate(shape)
    ]
    places = torch.stack(columns, 1)
    RECORDING.get().picked[read(places)] = cast(x, torch.bool).flatten()
    return places


def _choices_before(value: Value) -> Size:
    """Among how many the latest top-k chose, or -1."""
    tops = [x for x in upstream([value]) if x.op == TOP_INDICES]
    return tops[-1].operands[0].shape[tops[-1].attributes["axis"]] if tops else -1


@lowers("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    recording, origin, axis = RECORDING.get(), read(index), dim % x.dim()
    while origin not in recording.picked and origin.op in ("Reshape", "Slice"):
        origin = origin.operands[0]
    if origin in recording.picked:
        recording.warnings.append(UNROUTED)
        picked = recording.picked[origin].reshape(-1, *[1] * (x.dim() - axis - 1))
        source = torch.where(picked, source, 0)
    return _index_put(x, [*[None] * axis, index], source if alpha == 1 else source * alpha, True)


@lowers("one_hot")
def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Error("its code counts classes in the data, so that shapes depend on the data")
    return cast(x.unsqueeze(-1) == arange(num_classes), torch.int64)


@lowers("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = _take(x, dim, shape_of(x)[dim] - 1 - arange(shape_of(x)[dim]))
    return x


@lowers("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = arange((shape_of(x)[dim] - size) // step + 1) * step
    return _take(x, dim, starts.unsqueeze(1) + arange(size)).movedim(dim % x.dim() + 1, -1)


@lowers("searchsorted")
def _search(ordered: Tensor, x: Any, right: bool = False, side: Any = None, **more: Any) -> Any:
    if more.get("sorter") is not None or not isinstance(x, Tensor):
        return NotImplemented
    right = right or side == "right"
    if x.dtype == torch.int64 and (first := _first_of_count(read(ordered))) is not None:
        return (x - first + int(right)).clamp(0, shape_of(ordered)[-1])
    bounds = ordered.unsqueeze(-2)
    return (bounds <= x.unsqueeze(-1) if right else bounds < x.unsqueeze(-1)).sum(-1)


@lowers("bucketize")
def _bucketize(x: Any, boundaries: Tensor, **settings: Any) -> Any:
    return _search(boundaries, x, **settings)


def _first_of_count(value: Value) -> Size | None:
    """Where the last axis starts, if it plainly counts up by ones."""
    if value.op == "Range":
        return 0
    if value.op in ("Expand", "Reshape") and same(value.shape[-1:], value.operands[0].shape[-1:]):
        return _first_of_count(value.operands[0])
    if value.op != "Add" or value.dtype != torch.int64:
        return None
    first, added = _first_of_count(value.operands[0]), value.operands[1]
    amount = added.attributes["numbers"][0] if added.op == SIZES else uniform(added)
    return None if first is None or amount is None else first + amount


def _triangle(upper: int, x: Tensor, diagonal: Any = 0) -> Tensor:
    return apply("Trilu", [x, cast(diagonal, torch.int64)], shape_of(x), x.dtype, upper=upper)


LOWERINGS["tril"], LOWERINGS["triu"] = partial(_triangle, 0), partial(_triangle, 1)
