"""Records what a module computes in training, for any batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from partita import _batch
from partita._errors import Error
from partita._example import Example
from partita._gradients import custom_backwards
from partita._idioms import traceable_idioms
from partita._state import in_training

# What the trace puts before the name of each submodule and tensor.
PREFIX = "traced."

OutputPicker = Callable[[Any], Tensor]


def first_output(result: Any) -> Any:
    while isinstance(result, Mapping | tuple | list) and result:
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    return result


@dataclass(frozen=True)
class Trace:
    module: nn.Module
    example: Example
    pick: OutputPicker
    program: ExportedProgram
    custom_backwards: set[str]  # The program has only the forward of each.


def trace(module: nn.Module, example: Example, output: OutputPicker) -> Trace:
    custom: set[str] = set()
    root = _Root(module, example, output, custom.update)

    def record(tensors: list[Tensor]) -> ExportedProgram:
        shapes = (tuple({0: Dim.AUTO} for _ in tensors),)
        with in_training(module), torch.enable_grad():
            return torch.export.export(root, tuple(tensors), dynamic_shapes=shapes, strict=False)

    try:
        program = record(list(example.inputs.values()))
        _batch.refuse_fixed(program, list(example.inputs))
        _batch.refuse_branches(program, list(example.inputs.values()), record)
    except GuardOnDataDependentSymNode as error:
        raise Error(
            "the module's control flow depends on a tensor's values, at the line that the error "
            "above shows; use torch.where there, and set any rate of LayerDrop to 0"
        ) from error
    return Trace(module, example, output, program, custom)


class _Root(nn.Module):  # type: ignore[misc, unused-ignore]
    """Takes tensors alone and gives one, so that caches and the like stay inside."""

    def __init__(
        self,
        module: nn.Module,
        example: Example,
        output: OutputPicker,
        note: Callable[[set[str]], None],
    ) -> None:
        super().__init__()
        self.traced = module
        self.call = example.call
        self.pick: Callable[[Any], object] = output
        self.note = note

    def forward(self, *tensors: Tensor) -> Tensor:
        with traceable_idioms():
            result = self.pick(self.call(self.traced, tensors))
        if not isinstance(result, Tensor):
            raise Error(
                f"the module's output is of type {type(result).__name__}; say which tensor the "
                "loss reads, as in output=lambda result: result.logits"
            )
        self.note(custom_backwards(result))
        return result
