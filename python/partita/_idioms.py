"""Lets PyTorch's tracer follow common code that would stop it, or fix the batch."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from partita._errors import Error


@contextmanager
def traceable_idioms() -> Iterator[None]:
    plain_len = builtins.len

    def open_len(x: Any) -> Any:
        """Python's own turns an open dimension into the example's number."""
        return x.shape[0] if isinstance(x, Tensor) and x.dim() > 0 else plain_len(x)

    with mock.patch.object(builtins, "len", open_len), _Rewriter():
        yield


class _Rewriter(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.draw: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is Tensor.data:
            if func.__name__ != "__get__":
                raise Error("the module assigns to .data; compute a new tensor instead")
            return args[0].detach()
        # LayerDrop asks whether torch.rand([]) < 0 when it is off.
        if func in (Tensor.lt, Tensor.__lt__) and args[0] is self.draw:
            bound = args[-1]
            if isinstance(bound, int | float) and bound <= 0:
                return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.dim() == 0:
            self.draw = result
        return result
