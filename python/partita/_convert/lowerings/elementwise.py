"""Arithmetic, logic and activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import (
    LOWERINGS,
    broadcast,
    cast,
    common_kind,
    lowers,
    shape_of,
)
from partita._convert.recorder import apply, parts
from partita._convert.values import COMPLEX, STOP
from partita._errors import Error

_FLOAT, _BOOL = torch.float32, torch.bool
_OF_FLOATS = ("Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Tanh", "Erf", "Sigmoid", "Mish")

# The operators of the graph whose every element comes from the same element of their operands.
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Clip", "Where", "Cast", "Dropout"),
    *("And", "Or", "Xor", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "IsNaN", "IsInf", "Relu", "LeakyRelu"),
    *("Swish", "Gelu", "Softplus", STOP, *_OF_FLOATS),
}


def _of(op: str, *operands: Any, kind: Any = None, result: Any = None, **settings: Any) -> Tensor:
    kind = kind or common_kind(*operands)
    if kind.is_complex:
        raise Error(f"its code needs {op} of complex numbers")
    inputs = [cast(x, kind) for x in operands]
    return apply(op, inputs, broadcast(*map(shape_of, inputs)), result or kind, **settings)


def _add(op: str, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    if op == "Add" and common_kind(a, b) == _BOOL:
        return _of("Or", a, b)
    return _of(op, a, b if alpha == 1 else b * alpha)


@lowers("rsub")
def _rsub(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    return _add("Sub", b, a, alpha)


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return apply(COMPLEX, [real, imaginary], shape_of(real), torch.complex64)


@lowers("mul multiply")
def _mul(a: Any, b: Any) -> Tensor:
    if not common_kind(a, b).is_complex:
        return _of("And" if common_kind(a, b) == _BOOL else "Mul", a, b)
    a, b = (a, b) if common_kind(a).is_complex else (b, a)
    if not common_kind(b).is_complex:
        return _complex(*(part * b for part in parts(a)))
    (p, q), (r, s) = parts(a), parts(b)
    return _complex(p * r - q * s, q * r + p * s)


LOWERINGS["polar"] = lambda length, angle: _complex(length * angle.cos(), length * angle.sin())
LOWERINGS["view_as_complex"] = lambda x: _complex(*x.unbind(-1))
LOWERINGS["view_as_real"] = lambda x: torch.stack(parts(x), -1)


@lowers("div divide true_divide")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _of("Div", a, b, kind=_FLOAT)
    if common_kind(a, b) == _FLOAT:
        return _of("Div", a, b).floor() if rounding_mode == "floor" else _of("Div", a, b).trunc()
    return _of("Div", _of("Sub", a, _of("Mod", a, b)) if rounding_mode == "floor" else a, b)


@lowers("remainder")
def _remainder(a: Any, b: Any) -> Tensor:
    if common_kind(a, b) == _FLOAT:
        return _of("Sub", a, _div(a, b, "floor") * b)
    return _of("Mod", a, b)


@lowers("where")
def _where(condition: Tensor, a: Any = None, b: Any = None) -> Any:
    if a is None:
        return condition.nonzero().unbind(1)
    kind = common_kind(a, b)
    if kind == _BOOL:
        return condition & cast(a, kind) | ~condition & cast(b, kind)
    inputs = [cast(condition, _BOOL), cast(a, kind), cast(b, kind)]
    return apply("Where", inputs, broadcast(*map(shape_of, inputs)), kind)


@lowers("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    filled: Tensor = _where(mask, cast(value, x.dtype), x)
    return filled


@lowers("clamp clip clamp_min")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    kind = common_kind(x, *(bound for bound in (min, max) if bound is not None))
    inputs = [None if operand is None else cast(operand, kind) for operand in (x, min, max)]
    return apply("Clip", inputs, broadcast(*(shape_of(y) for y in inputs if y is not None)), kind)


@lowers("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x if beta == 1 else x * beta
    y = _of("Softplus", scaled) if beta == 1 else _of("Softplus", scaled) / beta
    return y if threshold >= 20 else torch.where(scaled > threshold, x, y)


@lowers("dropout")
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """One with a rate of 0 stays, since the job may set another."""
    inputs = [x, cast(p, _FLOAT), cast(True, _BOOL)]
    return apply("Dropout", inputs, shape_of(x), x.dtype) if train else x


def _bitwise(op: str, *operands: Any) -> Tensor:
    if common_kind(*operands) != _BOOL:
        if op == "And" and _BOOL in map(common_kind, operands):  # Only the lowest bit counts.
            return _of("Mod", _of("Mul", *operands), 2)
        raise Error("its code works on the bits of integers")
    return _of(op, *operands)


def _rounding(op: str, x: Tensor) -> Tensor:
    return _of(op, x) if x.dtype == _FLOAT else x.clone()


_OTHERS: dict[str, Callable[..., Tensor]] = {
    "add": partial(_add, "Add"),
    "sub": partial(_add, "Sub"),
    "floor_divide": partial(_div, rounding_mode="floor"),
    "fmod": partial(_of, "Mod", fmod=1),
    "maximum": partial(_of, "Max"),
    "minimum": partial(_of, "Min"),
    "clamp_max": lambda x, bound: _clamp(x, None, bound),
    "ne": lambda a, b: _of("Not", _of("Equal", a, b, result=_BOOL)),
    "isnan": partial(_of, "IsNaN", kind=_FLOAT, result=_BOOL),
    "isinf": partial(_of, "IsInf", kind=_FLOAT, result=_BOOL),
    "trunc": lambda x: x.sign() * x.abs().floor(),
    "tan": lambda x: x.sin() / x.cos(),
    "signbit": lambda x: (x < 0) | (x.reciprocal() < 0),
    "square": lambda x: _of("Pow", x, 2),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "silu": partial(_of, "Swish"),
    "gelu": lambda x, approximate="none": _of("Gelu", x, approximate=approximate),
    "leaky_relu": lambda x, slope=0.01: _of("LeakyRelu", x, alpha=float(slope)),
    "log_sigmoid": lambda x: -_of("Softplus", -x),
}
LOWERINGS.update(_OTHERS)
for _op in "Abs", "Neg", "Sign", "Pow", "Relu":
    LOWERINGS[_op.lower()] = partial(_of, _op)
for _op in _OF_FLOATS:
    LOWERINGS[_op.lower()] = partial(_of, _op, kind=_FLOAT)
for _op in "Floor", "Ceil", "Round":
    LOWERINGS[_op.lower()] = partial(_rounding, _op)
for _op in "And", "Or", "Xor", "Not":
    LOWERINGS[f"logical_{_op.lower()}"] = partial(_of, _op, kind=_BOOL)
    LOWERINGS[f"bitwise_{_op.lower()}"] = LOWERINGS[f"__{_op.lower()}__"] = partial(_bitwise, _op)
for _name, _op in zip(
    ("eq", "lt", "le", "gt", "ge"),
    ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    strict=True,
):
    LOWERINGS[_name] = partial(_of, _op, result=_BOOL)
