"""Runs a module as partita would: in float32 or wider. Dropout is off, as masks would differ."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from partita._check.trial import Trial, widened
from partita._idioms import visible_calls
from partita._state import in_training


@contextmanager
def borrowed(trial: Trial, leaves: dict[str, Tensor]) -> Iterator[None]:
    """Meanwhile the module holds `leaves`, and stand-ins for its other tensors."""
    module = trial.trace.module
    stand_ins = {id(module.get_parameter(name)): leaf for name, leaf in leaves.items()}
    with ExitStack() as stack:
        stack.enter_context(in_training(module))
        for name, leaf in leaves.items():
            for hook in (module.get_parameter(name)._backward_hooks or {}).values():
                leaf.register_hook(hook)
        for part in module.modules():
            for holder in part._parameters, part._buffers, vars(part):
                for key, x in holder.items():
                    if isinstance(x, Tensor):
                        if id(x) not in stand_ins:
                            # Only a parameter is known not to change as the module runs.
                            is_fixed = isinstance(x, nn.Parameter)
                            stand_ins[id(x)] = x.detach() if is_fixed else x.detach().clone()
                        holder[key] = stand_ins[id(x)]
        stack.enter_context(torch.enable_grad())
        stack.enter_context(visible_calls())
        stack.enter_context(_WithoutDropout())
        if trial.has_halves:
            stack.enter_context(_Widened())
        yield


def forward(trial: Trial, rows: int) -> Tensor:
    """Inside `borrowed`."""
    trace = trial.trace
    inputs = [widened(x[:rows]).clone() for x in trial.inputs.values()]
    return trace.pick(trace.example.call(trace.module, inputs))


def backward(
    roots: list[Tensor], seeds: list[Tensor], leaves: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The gradient of each leaf that the roots depend on."""
    pairs = [pair for pair in zip(roots, seeds, strict=True) if pair[0].requires_grad]
    if pairs and leaves:
        roots, seeds = map(list, zip(*pairs, strict=True))
        torch.autograd.backward(roots, seeds, inputs=list(leaves.values()))
    return {name: x.grad.to_dense() for name, x in leaves.items() if x.grad is not None}


class _WithoutDropout(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Puts its mean in place of each mask, as the graph does."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func in (aten.bernoulli_.float, aten.bernoulli.p):
            mask = args[0] if func is aten.bernoulli_.float else args[0].clone()
            return mask.fill_(args[1] if len(args) > 1 else 0.5)
        if func in (aten.native_dropout.default, aten.native_dropout_backward.default):
            # As GPUs take it. The rate, and then the scale, is the last number.
            forward = func is aten.native_dropout.default
            args = (args[0], 0.0, True) if forward else (*args[:2], 1.0)
        return func(*args, **(kwargs or {}))


class _Widened(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Widens a weight only for the call that reads it."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "size", "dim"):
            return func(*args, **(kwargs or {}))
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        args, kwargs = _wide(args), {name: _wide(x) for name, x in (kwargs or {}).items()}
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return func(*args, **kwargs)


def _wide(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_wide, x))
    if x is torch.float16 or x is torch.bfloat16:
        return torch.float32
    return widened(x) if isinstance(x, Tensor) else x
