"""The types that a model's code names itself, whatever type the job gives the model."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from partita._convert.recorder import WIDE, Traced, alias, apply, read


class _Torch:
    """What a model's code sees as `torch`. Its `x.to(torch.float32)` is not `x.to(y.dtype)`."""

    float32 = float = WIDE

    def finfo(self, dtype: torch.dtype = WIDE) -> torch.finfo:
        return torch.finfo(torch.float32 if dtype == WIDE else dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextmanager
def float32_told_apart(model: nn.Module) -> Iterator[None]:
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    with ExitStack() as stack:
        for name in names:
            source = sys.modules.get(name)
            if not name.startswith("torch.") and getattr(source, "torch", None) is torch:
                stack.enter_context(mock.patch.object(source, "torch", _Torch()))
        yield


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers of a type of 16 bits, still held in float32."""
    limits = torch.finfo(dtype)
    x = alias(x) if x.is_floating_point() else apply("Cast", [x], read(x).shape, torch.float32)
    least, most = math.log2(limits.tiny), math.floor(math.log2(limits.max))
    exponent = (x.abs().log() / math.log(2)).floor().clamp(least, most)
    # A kernel's power of 2 may be a little off, which would break the many ties.
    powers = torch.tensor([2.0**n for n in range(int(least), most + 1)])
    power = nn.functional.embedding((exponent - least).long(), powers[:, None])[..., 0]
    result = alias((x / power / limits.eps).round() * limits.eps * power, is_wide=False)
    result.rounded_to = dtype
    return result


def in_type_of_operands(compute: Callable[[Sequence[Any]], Any], operands: Sequence[Any]) -> Any:
    """An elementwise operator rounds, if the code has cast its floats to one type of 16 bits."""
    floats = [x for x in operands if isinstance(x, Traced) and x.is_floating_point()]
    types = {x.rounded_to for x in floats}
    if len(types) != 1 or (dtype := types.pop()) is None:
        return compute(operands)
    result = compute([_rounded_operand(x, dtype) for x in operands])
    is_float = isinstance(result, Traced) and result.is_floating_point()
    return rounded(result, dtype) if is_float else result


def _rounded_operand(x: Any, dtype: torch.dtype) -> Any:
    if not isinstance(x, Traced) or x.dtype == torch.bool:
        return x
    return alias(x if x.is_floating_point() else rounded(x, dtype))
