"""New tensors, copies and casts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import (
    LOWERINGS,
    arange,
    cast,
    common_kind,
    lowers,
    shape_of,
)
from partita._convert.lowerings.views import expand
from partita._convert.precision import rounded
from partita._convert.recorder import WIDE, alias, detach, read, refused
from partita._convert.values import Size, formula


@lowers("clone contiguous lift_fresh_copy")
def _clone(x: Tensor, **_: Any) -> Tensor:
    return alias(x if torch.is_grad_enabled() else detach(x))


@lowers("to type_as")
def _to(x: Any, *targets: Any, dtype: Any = None, copy: bool = False, **_: Any) -> Tensor:
    for target in targets:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
        dtype = WIDE if getattr(target, "is_wide", False) else dtype
    if dtype is not None and dtype.is_floating_point and dtype.itemsize == 1:
        return refused(shape_of(x), dtype, "its code rounds values to floats of 8 bits")
    copies = copy or [flag for flag in targets if isinstance(flag, bool)][1:] == [True]
    if dtype in (torch.bfloat16, torch.float16) and not read(x).has_gradient:
        return rounded(x, dtype)
    if dtype is not None and dtype != WIDE and (x.is_wide or x.rounded_to):
        x = alias(x, is_wide=False)
    return cast(_clone(x) if copies else x, dtype or x.dtype)


@lowers("_to_copy")
def _to_copy(x: Tensor, dtype: Any = None, **_: Any) -> Tensor:
    return _to(x, dtype=dtype, copy=True)


@lowers("copy fill")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return expand(cast(source, x.dtype), shape_of(x))


LOWERINGS["zero"] = lambda x: _copy(x, 0)


@lowers("full")
def _full(size: Sequence[Size], fill_value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _clone(expand(cast(fill_value, dtype or common_kind(fill_value)), size))


@lowers("new_full")
def _new_full(x: Tensor, size: Sequence[Size], value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _full(size, value, dtype or x.dtype)


@lowers("full_like")
def _full_like(x: Tensor, value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _full(shape_of(x), value, dtype or x.dtype)


@lowers("scalar_tensor")
def _scalar_tensor(value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return cast(value, dtype or torch.float32)


def _filled_with(function: Callable[..., Tensor], value: float) -> Callable[..., Tensor]:
    return lambda *arguments, **settings: function(*arguments, value, **settings)


for _name, _value in {"empty": 0.0, "zeros": 0.0, "ones": 1.0}.items():
    LOWERINGS[_name] = _filled_with(_full, _value)
    LOWERINGS[f"new_{_name}"] = _filled_with(_new_full, _value)
    LOWERINGS[f"{_name}_like"] = _filled_with(_full_like, _value)


@lowers("arange")
def _arange(*bounds: Any, dtype: Any = None, **_: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = -((start - end) // step)
    places = arange(count if common_kind(*bounds) == torch.int64 else int(count))
    places = places if formula(step) == 1 else places * step
    return cast(places if formula(start) == 0 else places + start, dtype or common_kind(*bounds))


@lowers("eye")
def _eye(rows: Size, columns: Size = None, dtype: Any = None, **_: Any) -> Tensor:
    diagonal = arange(rows).unsqueeze(1) == arange(rows if columns is None else columns)
    return cast(diagonal, dtype or torch.float32)


@lowers("rand randn")
def _noise(size: Sequence[Size], **_: Any) -> Tensor:
    """LayerDrop draws a number even when it is off, so noise is refused only where it is used."""
    reason = (
        "its code draws random numbers other than dropout's, as LayerDrop and a router's jitter "
        "do; set that to 0 in the config"
    )
    return refused(size, torch.float32, reason)


@lowers("rand_like randn_like uniform normal exponential bernoulli")
def _noise_like(x: Tensor, *_: Any, **settings: Any) -> Tensor:
    return _noise(shape_of(x))
