"""Tensors without elements, which record what is computed from them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from partita._convert.sizes import Sizes
from partita._convert.values import (
    COMPLEX,
    DOMAIN,
    INPUT,
    REFUSED,
    SIZES,
    STARTS,
    STOP,
    Size,
    Value,
    is_open,
)
from partita._errors import Error

Layout = Callable[[Tensor], Tensor]

# As many as partita reads.
_MOST_VALUES = 1_000_000

# A traced model is in float32, so this type stands for a float32 that its code names itself.
WIDE = torch.float64

UNROUTED = "its experts are of a kind that partita cannot route, so every token passes through all"


@dataclass(frozen=True)
class Reach:
    """What a causal mask lets a token see of its document. 0 is no limit."""

    window: int = 0
    chunk: int = 0


@dataclass
class Recording:
    sizes: Sizes
    module: str = ""  # The path of the one that is running.
    inputs: dict[str, Tensor] = field(default_factory=dict)
    masks: dict[Value, Reach] = field(default_factory=dict)
    # What is computed from places in the row, but allows for documents.
    knows_documents: set[Value] = field(default_factory=set)
    # Each result of `nonzero` lists all places. This says which of them were really picked.
    picked: dict[Value, Tensor] = field(default_factory=dict)
    # The parameters that the graph declares in another shape than the module, by name.
    layouts: dict[str, Layout] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    count: int = 0

    def add(
        self,
        op: str,
        inputs: tuple[Value | None, ...],
        shape: Sequence[Size],
        dtype: torch.dtype,
        attributes: dict[str, Any],
        is_wide: bool,
    ) -> Value:
        self.count += 1
        if self.count > _MOST_VALUES:
            raise Error(f"unrolled, it passes the limit of {_MOST_VALUES:,} operators; lower `seq`")
        return Value(op, inputs, tuple(shape), dtype, self.module, attributes, is_wide)

    def input(self, name: str) -> Tensor:
        if name not in self.inputs:
            shape = (self.sizes.batch, self.sizes.sequence)
            self.inputs[name] = Traced(Value(INPUT, (), shape, torch.int64, "", {"name": name}))
        return self.inputs[name]


RECORDING: ContextVar[Recording] = ContextVar("recording")


class Traced(Tensor):  # type: ignore[misc, unused-ignore]
    """Stands for a value until it is changed in place. A view follows the changes of its base."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    value: Value
    base: "Traced | None"
    is_wide: bool  # As its value is, unless it has been cast since.
    rounded_to: torch.dtype | None = None  # A type of 16 bits that the code has cast it to.

    def __new__(cls, value: Value, base: "Traced | None" = None) -> "Traced":
        zeros = [0] * len(value.shape)
        self: Traced = Tensor._make_wrapper_subclass(  # type: ignore[assignment, unused-ignore]
            cls, value.shape, zeros, dtype=value.dtype, device=torch.device("cpu"), storage_size=0
        )
        self.value, self.base, self.is_wide = value, base, value.is_wide
        return self

    def __init__(self, value: Value, base: "Traced | None" = None) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any) -> Any:  # type: ignore[override, unused-ignore]
        raise RuntimeError(f"{func} was given a tensor of a trace that has ended")

    def __repr__(self) -> str:  # type: ignore[override, unused-ignore]
        return f"Traced({self.value.op}, {list(self.value.shape)})"


def read(x: Any) -> Value:
    assert isinstance(x, Traced)
    if x.base is not None and (now := read(x.base)) is not x.value.inputs[0]:
        x.value = replace(x.value, inputs=(now,))
    return x.value


def document_starts() -> Tensor:
    """int64 [batch, sequence]: the place in its row at which each token's document starts."""
    return RECORDING.get().input(STARTS)


def kind_of(dtype: torch.dtype) -> torch.dtype:
    """The job decides the precision, so a graph has one type of each kind."""
    if dtype.is_complex:
        return torch.complex64
    if dtype.is_floating_point:
        return torch.float32
    return torch.bool if dtype == torch.bool else torch.int64


def apply(
    op: str,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Size],
    dtype: torch.dtype,
    **attributes: Any,
) -> Tensor:
    values = tuple(None if x is None else read(_as_read(x)) for x in inputs)
    is_wide = dtype.is_floating_point and _gives_wide(op, inputs, shape)
    return Traced(RECORDING.get().add(op, values, shape, dtype, attributes, is_wide))


def _gives_wide(op: str, inputs: Sequence[Any], shape: Sequence[Size]) -> bool:
    """As in PyTorch, a single number does not widen a tensor."""
    wide = [x.is_wide for x in inputs if x is not None and (x.dim() or not shape)]
    if op in ("MatMul", "Einsum", "Conv"):
        return all(wide)
    return any(wide) and not op.startswith(DOMAIN)


def view(op: str, x: Tensor, shape: Sequence[Size], **attributes: Any) -> Tensor:
    if x.dtype.is_complex:
        halves = [view(op, part, shape, **attributes) for part in parts(x)]
        return apply(COMPLEX, halves, shape, x.dtype)
    base: Any = x if op == STOP else _as_read(x)
    value = RECORDING.get().add(op, (read(base),), shape, x.dtype, attributes, base.is_wide)
    return Traced(value, base)


def alias(x: Any, is_wide: bool | None = None) -> Traced:
    """The same value, which does not follow later changes of `x`."""
    other = Traced(read(x))
    other.is_wide = x.is_wide if is_wide is None else is_wide
    return other


def detach(x: Tensor) -> Tensor:
    return view(STOP, x, read(x).shape) if read(x).has_gradient else x


def _as_read(x: Tensor) -> Tensor:
    return x if torch.is_grad_enabled() else detach(x)


def parts(x: Tensor) -> list[Tensor]:
    """The real and the imaginary part of a complex tensor."""
    return [Traced(part) for part in read(x).operands]


def constant(real: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch():
        held = real.detach().to(kind_of(real.dtype), copy=True)
    return apply("Constant", [], held.shape, held.dtype, value=held)


def number(x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, torch.SymInt) and is_open(x):
        size = apply(SIZES, [], (), torch.int64, numbers=[x])
        return size if dtype == torch.int64 else apply("Cast", [size], (), dtype)
    known = int(x) if isinstance(x, torch.SymInt) else x
    known = float(known) if isinstance(known, torch.SymFloat) else known
    with torch._C._DisableTorchDispatch():
        held = torch.tensor(known, dtype=dtype)
    return apply("Constant", [], (), dtype, value=held)


def numbers(sizes: Sequence[Size]) -> Tensor:
    return apply(SIZES, [], (len(sizes),), torch.int64, numbers=list(sizes))


def refused(shape: Sequence[Size], dtype: torch.dtype, reason: str) -> Tensor:
    return apply(REFUSED, [], shape, kind_of(dtype), reason=reason)
