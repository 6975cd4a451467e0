"""Elementwise operators that overflow, round badly, mix types or have another slope at a bound."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from partita._mends.registry import aten, mends, zero_with_slope

# Below this, five terms of expm1's series are exact in float32. Above it, exp(x) - 1 nearly is.
_SERIES_BOUND = 0.1
# From here on, erfc is a continued fraction of this depth. Before it, 1 - erf(x) keeps five digits.
_FRACTION_BOUND, _FRACTION_DEPTH = 2, 16


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def _as_tensor(x: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(dtype)
    return torch.scalar_tensor(x, dtype=dtype, device=like.device)


@mends(aten.rsub.Scalar, aten.rsub.Tensor)
def _subtract_from(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    dtype = torch.result_type(x, other)
    return torch.sub(_as_tensor(other, dtype, x), x.to(dtype), alpha=alpha)


@mends(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Any:
    """The exporter divides integers as float32, which holds only 24 bits of them."""
    dtype = torch.result_type(x, other)
    if rounding_mode is None or dtype.is_floating_point:
        return NotImplemented
    x, other = x.to(dtype), _as_tensor(other, dtype, x)
    return (x if rounding_mode == "floor" else x - x.fmod(other)) // other


@mends(aten.add.Tensor)
def _add(a: Any, b: Any, *, alpha: float = 1) -> Any:
    are_flags = all(isinstance(x, Tensor) and x.dtype == torch.bool for x in (a, b))
    return a | b if are_flags and alpha else NotImplemented


@mends(aten.bitwise_not.default)
def _invert(x: Tensor) -> Any:
    return -x - 1 if x.dtype.is_signed else NotImplemented


@mends(aten.bitwise_and.Tensor, aten.bitwise_and.Scalar)
def _and(a: Tensor, b: Any) -> Any:
    """Masks are often integers, and partita has no operators on bits."""
    dtype = torch.result_type(a, b)
    if dtype == torch.bool:
        return NotImplemented
    if isinstance(b, int) and 0 <= b < 1 << 62 and b & (b + 1) == 0:
        return a.to(dtype) % (b + 1)
    has_flags = torch.bool in (a.dtype, getattr(b, "dtype", None))
    a, b = a.long(), _as_tensor(b, torch.int64, a)
    if has_flags:
        return (a * b % 2).to(dtype)
    # One for each bit but the sign.
    powers = (torch.arange(63, device=a.device).clamp_max(1) + 1).cumprod(0)
    first, second = (x.unsqueeze(-1) // powers % 2 for x in (a, b))
    low = (first * second * powers).sum(-1)
    return torch.where((a < 0) & (b < 0), low + torch.iinfo(torch.int64).min, low).to(dtype)


@mends(aten.bitwise_or.Tensor, aten.bitwise_or.Scalar)
def _or(a: Tensor, b: Any) -> Any:
    both = _and(a, b)
    return both if both is NotImplemented else a + b - both


@mends(aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar)
def _xor(a: Tensor, b: Any) -> Any:
    both = _and(a, b)
    return both if both is NotImplemented else a + b - 2 * both


@mends(aten.clamp.default, aten.clamp_min.default)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Any:
    """No gradient passes at a bound, where all of it passes ONNX's Clip."""
    if not x.is_floating_point():
        return NotImplemented
    if isinstance(low, int | float) and low == 0:
        x = x.relu()
    elif low is not None:
        x = torch.where(x <= low, _as_tensor(low, x.dtype, x), x)
    return x if high is None else torch.where(x >= high, _as_tensor(high, x.dtype, x), x)


@mends(aten.hardtanh.default)
def _hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Any:
    return _clamp(x, min_val, max_val)


@mends(aten.clamp_max.default)
def _clamp_max(x: Tensor, high: Any) -> Any:
    return _clamp(x, None, high)


@mends(aten.relu6.default)
def _relu6(x: Tensor) -> Any:
    return _clamp(x, 0, 6)


@mends(aten.log_sigmoid.default)
def _log_sigmoid(x: Tensor) -> Tensor:
    return -functional.softplus(-x)


@mends(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    """Adds back what 1 + x rounded away."""
    x = _as_float(x)
    total = x + 1
    lost = torch.where(x.abs() < 0.5, (x - (total - 1)) / total, 0)
    return total.log() + lost.detach()


@mends(aten.expm1.default, aten.special_expm1.default)
def _expm1(x: Tensor) -> Tensor:
    x = _as_float(x)
    is_small = x.abs() < _SERIES_BOUND
    small = torch.where(is_small, x, 0)
    series = small / 5 + 1
    for order in (4, 3, 2):
        series = series * small / order + 1
    return torch.where(is_small, series * small, x.exp() - 1)


@mends(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    return (_expm1(x) - _expm1(-x)) / 2


@mends(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    return (x.exp() + (-x).exp()) / 2


@mends(aten.erfc.default, aten.special_erfc.default)
def _erfc(x: Tensor) -> Tensor:
    is_far = x > _FRACTION_BOUND
    fraction = far = torch.where(is_far, _as_float(x), _FRACTION_BOUND)
    for level in range(_FRACTION_DEPTH, 0, -1):
        fraction = far + level / 2 / fraction
    return torch.where(is_far, (-far * far).exp() / fraction / math.sqrt(math.pi), 1 - x.erf())


@mends(aten.atan.default)
def _atan(x: Tensor) -> Tensor:
    """partita has no inverse of the tangent. Each step cubes an error that starts under 0.08."""
    x = _as_float(x)
    slope = x.detach().float().clamp(-1e18, 1e18)
    angle = slope / (1 + slope.abs()) * (math.pi / 2)
    for _ in range(3):
        angle = angle + (slope * angle.cos() - angle.sin()) / (angle.cos() + slope * angle.sin())
    return angle.to(x.dtype) + zero_with_slope(x, 1 / (1 + x * x))


@mends(aten.asin.default)
def _asin(x: Tensor) -> Tensor:
    return 2 * _atan(x / (1 + ((1 - x) * (1 + x)).sqrt()))


@mends(aten.acos.default)
def _acos(x: Tensor) -> Tensor:
    return 2 * _atan(((1 - x) / (1 + x)).sqrt())


@mends(aten.logaddexp.default)
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(a, b), -1).logsumexp(-1)


@mends(aten.logaddexp2.default)
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@mends(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def _xlogy(x: Any, y: Any) -> Tensor:
    """The exporter's has no slope where x is 0, and one that is not finite where y is too."""
    like = _as_float(x if isinstance(x, Tensor) else y)
    dtype = torch.promote_types(torch.result_type(x, y), like.dtype)
    x, y = _as_tensor(x, dtype, like), _as_tensor(y, dtype, like)
    return x * torch.where((x == 0) & (y <= 0), 1, y).log()
