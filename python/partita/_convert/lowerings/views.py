"""Every view is made of Reshape, Transpose, Slice and Expand."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import (
    LOWERINGS,
    arange,
    broadcast,
    cast,
    common_kind,
    from_end,
    lowers,
    shape_of,
    with_extent,
)
from partita._convert.recorder import Traced, apply, detach, numbers, read, view
from partita._convert.values import STOP, Size, formula, same
from partita._errors import Error

# ATen's "to the end" is the largest int64.
_FAR = 1 << 62

LOWERINGS["detach"] = detach
LOWERINGS["alias"] = LOWERINGS["lift_fresh"] = lambda x: x


@lowers("view reshape _unsafe_view")
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape, formulas = list(shape), [*map(formula, shape)]
    if -1 in formulas:
        axis = formulas.index(-1)
        shape[axis] = math.prod(shape_of(x)) // math.prod(shape[:axis] + shape[axis + 1 :])
    return x if same(shape, shape_of(x)) else view("Reshape", x, shape)


@lowers("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    shape = shape_of(x)
    shape.insert(dim % (x.dim() + 1), 1)
    return reshape(x, shape)


@lowers("squeeze")
def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    dims = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {from_end(d, x) for d in dims}
    return reshape(x, [n for i, n in enumerate(shape_of(x), -x.dim()) if i not in axes or n != 1])


@lowers("flatten")
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = shape_of(x) or [1]
    first, end = start_dim % len(shape), end_dim % len(shape) + 1
    return reshape(x, [*shape[:first], math.prod(shape[first:end]), *shape[end:]])


@lowers("unflatten")
def _unflatten(x: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    shape, axis = shape_of(x), dim % x.dim()
    return reshape(x, [*shape[:axis], *sizes, *shape[axis + 1 :]])


@lowers("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [dim % x.dim() for dim in dims]
    if order == sorted(order):
        return x
    return view("Transpose", x, [shape_of(x)[axis] for axis in order], perm=order)


@lowers("transpose")
def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


@lowers("t numpy_T")
def _reverse_axes(x: Tensor) -> Tensor:
    return _permute(x, range(x.dim())[::-1])


@lowers("expand broadcast_to")
def expand(x: Tensor, size: Sequence[Size], implicit: bool = False) -> Tensor:
    shape = broadcast(shape_of(x), [1 if formula(n) == -1 else n for n in size])
    return x if same(shape, shape_of(x)) else view("Expand", x, shape)


def _run(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    if step == 1 and same([start, count], [0, shape_of(x)[axis]]):
        return x
    return view("Slice", x, with_extent(x, axis, count), axis=axis, start=start, step=step)


def _bound(place: Size, extent: Size) -> Size:
    if isinstance(place, int) and place > _FAR:
        return extent
    return torch.sym_max(place + extent, 0) if place < 0 else extent if place > extent else place


@lowers("slice")
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    extent = shape_of(x)[dim]
    start = 0 if start is None else _bound(start, extent)
    end = extent if end is None else _bound(end, extent)
    count = (end - start + step - 1) // step if end >= start else 0
    return _run(x, from_end(dim, x), start, count, step)


@lowers("narrow")
def _narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    return _run(x, from_end(dim, x), start + shape_of(x)[dim] if start < 0 else start, length)


@lowers("select")
def _select(x: Tensor, dim: int, index: Size) -> Tensor:
    if index >= shape_of(x)[dim] or -index > shape_of(x)[dim]:
        raise IndexError(f"the index {index} is out of range")
    return _squeeze(_narrow(x, dim, index, 1), dim)


@lowers("unbind")
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, index) for index in range(shape_of(x)[dim])]


@lowers("split split_with_sizes")
def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, Sequence):
        extent = shape_of(x)[dim]
        whole = int((extent + sizes - 1) // sizes) - 1
        sizes = [sizes] * whole + [extent - whole * sizes]
    starts = accumulate(sizes, initial=0)
    return [_run(x, from_end(dim, x), *run) for run in zip(starts, sizes, strict=False)]


@lowers("chunk")
def _chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(x, (shape_of(x)[dim] + chunks - 1) // chunks, dim)


@lowers("cat concat concatenate")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    kind = common_kind(*tensors)
    kept = [cast(x, kind) for x in tensors if not same(shape_of(x), [0])]
    kept = [x for x in kept if formula(shape_of(x)[dim]) != 0] or [tensors[0]]
    if len(kept) == 1:
        return Traced(read(kept[0]))
    axis = from_end(dim, kept[0])
    shape = with_extent(kept[0], axis, sum(shape_of(x)[axis] for x in kept))
    return apply("Concat", kept, shape, kind, axis=axis)


@lowers("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([_unsqueeze(x, dim) for x in tensors], dim)


@lowers("repeat")
def _repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = reshape(x, [1] * (len(repeats) - x.dim()) + shape_of(x))
    for axis, count in enumerate(repeats):
        x = _repeated(x, axis, count, axis)
    return Traced(read(x))


@lowers("repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, **_: Any) -> Tensor:
    if isinstance(repeats, Tensor):
        raise Error("its code repeats elements as often as a tensor says")
    x, axis = (_flatten(x), 0) if dim is None else (x, dim % x.dim())
    return Traced(read(_repeated(x, axis, repeats, axis + 1)))


def _repeated(x: Tensor, axis: int, count: Size, new_axis: int) -> Tensor:
    if formula(count) == 1:
        return x
    once = _unsqueeze(x, new_axis)
    many = expand(once, with_extent(once, new_axis, count))
    return reshape(many, with_extent(x, axis, shape_of(x)[axis] * count))


@lowers("constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[Size], value: Any = 0) -> Tensor:
    if same(pad, [0] * len(pad)):
        return Traced(read(x))
    sides = [*pad, *[0] * (2 * x.dim() - len(pad))]
    before, after = sides[0::2][::-1], sides[1::2][::-1]
    shape = [sum(extents) for extents in zip(before, shape_of(x), after, strict=True)]
    return apply("Pad", [x, numbers(before + after), cast(value, x.dtype)], shape, x.dtype)


def overwrite(x: Any, new: Tensor) -> None:
    """Changes a tensor in place, and with it whatever it is a view of."""
    while x.base is not None:
        x, new = x.base, _with_view_as(x.base, x, new)
    x.value = read(new)


def _with_view_as(base: Tensor, part: Tensor, new: Tensor) -> Tensor:
    op, settings = read(part).op, read(part).attributes
    if op == "Reshape":
        return reshape(new, shape_of(base))
    if op == "Transpose":
        return _permute(new, [settings["perm"].index(axis) for axis in range(base.dim())])
    if op == STOP:
        with torch.enable_grad():
            return base - detach(base) + detach(new)
    if op != "Slice":
        raise Error("its code writes to a tensor that was expanded")
    axis, start, step = settings["axis"], settings["start"], settings["step"]
    count = shape_of(part)[axis]
    if step == 1:
        rest = _run(base, axis, start + count, shape_of(base)[axis] - start - count)
        return _cat([_run(base, axis, 0, start), new, rest], axis)
    places = reshape(arange(count) * step + start, [count, *[1] * (-axis - 1)])
    return base.scatter(axis, expand(places, shape_of(new)), new)
