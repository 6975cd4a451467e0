"""Weights of any size that take next to no memory or time, for the check."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_RANK = 16
_AXES = "abcdefghijklmnopq"
# The letter that is summed over, and the one for the rows of a product.
_SUM, _ROWS = "z", "y"

Factors = list[tuple[str, Tensor]]


class Sketch(Tensor):  # type: ignore[misc, unused-ignore]
    """A tensor of low rank, held as the operands of an einsum.

    Products, look-ups and views never make its elements. Any other operator does.
    """

    axes: str
    factors: Factors

    def __new__(cls, axes: str, factors: Factors) -> "Sketch":
        extents = {c: n for term, x in factors for c, n in zip(term, x.shape, strict=True)}
        shape = [extents[letter] for letter in axes]
        self: Sketch = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)  # type: ignore[assignment, unused-ignore]
        self.axes, self.factors = axes, factors
        return self

    def __init__(self, axes: str, factors: Factors) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any) -> Any:  # type: ignore[override, unused-ignore]
        raise RuntimeError(f"{func} was given a sketch")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs = kwargs or {}
        if name in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _SHORT_CUTS and (y := _SHORT_CUTS[name](*args, **kwargs)) is not NotImplemented:
            return y
        return func(*_whole(args), **{key: _whole(x) for key, x in kwargs.items()})


def sketch(shape: Sequence[int], noise: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """Its factors are parts of `noise`. Also gives their weights, which take the gradient."""
    axes, factors = _AXES[: len(shape)], []
    for letter, extent in zip(axes, shape, strict=True):
        offset = (offset + 7919) % (len(noise) - extent * _RANK)
        factors.append((letter + _SUM, noise[offset : offset + extent * _RANK].view(extent, _RANK)))
    weights = torch.ones(_RANK, requires_grad=True)
    scale = torch.tensor(1 / math.sqrt(_RANK * shape[-1]))
    return Sketch(axes, [("", scale), (_SUM, weights), *factors]), weights


def noise_for(extent: int, generator: torch.Generator) -> Tensor:
    """Enough for sketches with no longer axis."""
    return torch.randn(extent * _RANK + (1 << 20), generator=generator)


def _contract(factors: Factors, result: str) -> Tensor:
    """From left to right, so that small operands should come first."""
    (term, total), *rest = factors
    for i, (other, x) in enumerate(rest):
        needed = result + "".join(later for later, _ in rest[i + 1 :])
        kept = "".join(c for c in dict.fromkeys(term + other) if c in needed)
        term, total = kept, torch.einsum(f"{term},{other}->{kept}", total, x)
    return torch.einsum(f"{term}->{result}", total)


def _whole(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_whole, x))
    return _contract(x.factors, x.axes) if isinstance(x, Sketch) else x


def _along(x: Sketch, dim: int, letters: str, change: Callable[[Tensor, int], Tensor]) -> Sketch:
    """`change` turns the axis into those of `letters`, in the one factor that has it."""
    old = x.axes[dim]
    factors = [
        (term.replace(old, letters), change(y, term.index(old)) if old in term else y)
        for term, y in x.factors
    ]
    return Sketch(x.axes.replace(old, letters), factors)


def _select(x: Any, index: Any) -> Any:
    is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)
    if not is_one or not isinstance(x, Sketch):
        return NotImplemented
    return _along(x, 0, "", lambda y, axis: y.select(axis, int(index)))


def _index_select(x: Sketch, dim: int, index: Tensor) -> Any:
    return _whole(_along(x, dim, x.axes[dim], lambda y, axis: y.index_select(axis, index)))


def _embedding(ids: Tensor, table: Sketch, padding_idx: int | None = None, **_: Any) -> Tensor:
    rows = _index_select(table, 0, ids.flatten())
    is_padding = ids.reshape(-1, 1) == (-1 if padding_idx is None else padding_idx)
    return torch.where(is_padding, rows.detach(), rows).reshape(*ids.shape, -1)


def _unflatten(x: Sketch, dim: int, sizes: Sequence[int]) -> Sketch:
    letters = "".join(letter for letter in _AXES if letter not in x.axes)[: len(sizes)]
    return _along(x, dim, letters, lambda y, axis: y.unflatten(axis, sizes))


def _view(x: Sketch, *shape: Any) -> Any:
    """Only one that cuts the first axis up."""
    shape = shape if isinstance(shape[0], int) else tuple(shape[0])
    count = len(shape) - x.dim() + 1
    is_cut = count > 0 and shape[count:] == x.shape[1:]
    return _unflatten(x, 0, shape[:count]) if is_cut else NotImplemented


def _permute(x: Sketch, *dims: Any) -> Sketch:
    order = dims if isinstance(dims[0], int) else dims[0]
    return Sketch("".join(x.axes[dim] for dim in order), x.factors)


def _transpose(x: Sketch, dim0: int = -2, dim1: int = -1) -> Sketch:
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(x, order)


def _matmul(x: Tensor, weight: Tensor) -> Any:
    if isinstance(x, Sketch) or not isinstance(weight, Sketch):
        return NotImplemented
    *outer, inner, columns = list(weight.axes)
    if outer and x.shape[:-2] != weight.shape[:-2]:
        return NotImplemented
    rows = "".join(outer) + _ROWS
    factors = sorted(weight.factors, key=lambda f: (columns in f[0], inner not in f[0]))
    flat = x if outer else x.reshape(-1, x.shape[-1])
    product = _contract([(rows + inner, flat), *factors], rows + columns)
    return product.reshape(*x.shape[:-1], weight.shape[-1]).contiguous()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + _whole(bias)


_FACTS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_floating_point"}
_FACTS |= {"requires_grad", "is_meta", "is_cuda", "is_nested", "__len__", "__hash__"}
_SHORT_CUTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("to", "type", "type_as", "float", "contiguous"),
        lambda x, *rest, **_: x if isinstance(x, Sketch) else x.float(),
    ),
    **dict.fromkeys(("t", "T", "mT", "transpose"), _transpose),
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    **dict.fromkeys(("view", "reshape"), _view),
    "addmm": lambda offset, x, weight: x @ weight + offset,
    "linear": _linear,
    "embedding": _embedding,
    "index_select": _index_select,
    "__getitem__": _select,
    "permute": _permute,
    "unflatten": _unflatten,
}
