"""Lets PyTorch's tracer follow common code that would stop it, or fix the batch."""

import builtins
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils.checkpoint import CheckpointFunction

from partita._errors import Error


@contextmanager
def traceable_idioms() -> Iterator[None]:
    plain_len = builtins.len

    def open_len(x: Any) -> Any:
        """Python's own turns an open dimension into the example's number."""
        return x.shape[0] if isinstance(x, Tensor) and x.dim() > 0 else plain_len(x)

    with mock.patch.object(builtins, "len", open_len), visible_calls(), _Rewriter():
        yield


@contextmanager
def visible_calls() -> Iterator[None]:
    """Undoes two habits of PyTorch that hide a part of the module from a tracer."""

    def run_once(function: Any, keeps_random_state: bool, *args: Any) -> Any:
        """Reentrant checkpointing would run under no_grad(), and so seem to stop the gradient."""
        return function(*args)

    def pass_on(function: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """`l1_loss` leaves its weight behind as it passes a call on to a mode."""
        if function is functional.l1_loss:
            kwargs.setdefault("weight", tensors[-1])
        return handle_torch_function(function, tensors, *args, **kwargs)

    with (
        mock.patch.object(CheckpointFunction, "apply", run_once),
        mock.patch.object(functional, "handle_torch_function", pass_on),
    ):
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
        result = _REWRITTEN.get(func, func)(*args, **(kwargs or {}))
        if func is torch.rand and result.dim() == 0:
            self.draw = result
        return result


def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """PyTorch's asks whether a variance is negative, and clamps it in place."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.dim() < input.dim() else var
    var = var.detach().clamp_min(eps) + (var - var.detach())
    losses = (var.log() + (input - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def _embedding_bag(input: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    """A bag for each row. The exporter's loops over them, and partita could not split the batch."""
    if input.dim() != 2 or settings["max_norm"] or settings["scale_grad_by_freq"]:
        return functional.embedding_bag(input, weight, **settings)
    rows, padding = functional.embedding(input, weight), settings["padding_idx"]
    counts = (input != (-1 if padding is None else padding % weight.shape[0])).unsqueeze(-1)
    if settings["mode"] == "max":
        return torch.where(counts.any(1), rows.masked_fill(~counts, -math.inf).max(1)[0], 0)
    if settings["per_sample_weights"] is not None:
        rows = rows * settings["per_sample_weights"].unsqueeze(-1)
    total = torch.where(counts, rows, 0).sum(1)
    return total if settings["mode"] == "sum" else total / counts.sum(1).clamp_min(1)


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """PyTorch's fixes the batch, in a matrix of each row against each."""
    if x.dim() != 2 or wrap:
        return x.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(extent, device=x.device) for extent in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """PyTorch's fixes the batch."""
    if dim is None:
        return input.flatten()[indices.flatten()]
    shape = list(torch.broadcast_shapes(*(x.select(dim, 0).shape for x in (input, indices))))
    shape.insert(dim % input.dim(), -1)
    return input.expand(shape).gather(dim, indices.expand(shape) % input.shape[dim])


_REWRITTEN: dict[Any, Callable[..., Tensor]] = {
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    functional.embedding_bag: _embedding_bag,
    Tensor.fill_diagonal_: _fill_diagonal,
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
}
