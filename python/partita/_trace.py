"""Records what a module computes in training, for any batch."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from partita._errors import Error, some_of
from partita._example import Example
from partita._gradients import custom_backwards
from partita._idioms import traceable_idioms

# What the trace puts before the name of each submodule and tensor.
PREFIX = "traced."

OutputPicker = Callable[[Any], Tensor]


def first_output(result: Any) -> Any:
    while isinstance(result, Mapping | tuple | list) and result:
        result = next(iter(result.values() if isinstance(result, Mapping) else result))
    return result


def trace(module: nn.Module, example: Example, output: OutputPicker) -> ExportedProgram:
    tensors = tuple(example.inputs.values())
    root = _Root(module, example, output)
    try:
        with _in_training(module), torch.enable_grad():
            program = torch.export.export(
                root, tensors, dynamic_shapes=(tuple({0: Dim.AUTO} for _ in tensors),), strict=False
            )
    except GuardOnDataDependentSymNode as error:
        raise Error(
            "the module's control flow depends on a tensor's values, at the line that the error "
            "above shows; use torch.where there, and set any rate of LayerDrop to 0"
        ) from error
    _check_batch(program, list(example.inputs))
    return program


class _Root(nn.Module):  # type: ignore[misc, unused-ignore]
    """Takes tensors alone and gives one, so that caches and the like stay inside."""

    def __init__(self, module: nn.Module, example: Example, output: OutputPicker) -> None:
        super().__init__()
        self.traced = module
        self.call = example.call
        self.pick: Callable[[Any], object] = output

    def forward(self, *tensors: Tensor) -> Tensor:
        with traceable_idioms():
            result = self.pick(self.call(self.traced, tensors))
        if not isinstance(result, Tensor):
            raise Error(
                f"the module's output is of type {type(result).__name__}; say which tensor the "
                "loss reads, as in output=lambda result: result.logits"
            )
        if custom := custom_backwards(result):
            warnings.warn(
                f"ONNX cannot hold {some_of(custom)}; partita differentiates what the forward of "
                "such an autograd.Function computes",
                stacklevel=1,
            )
        return result


@contextmanager
def _in_training(module: nn.Module) -> Iterator[None]:
    """Then restores the modes, and any attribute in which `forward` left a tracer's tensor."""
    # One that is in training mode already may hold parts in eval mode on purpose.
    switches = not module.training
    before = [(vars(part), vars(part).copy()) for part in module.modules()]
    try:
        if switches:
            module.train()
        yield
    finally:
        if switches:
            module.eval()  # A module may do more in these two than set a flag.
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)


def _check_batch(program: ExportedProgram, names: list[str]) -> None:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for name, placeholder in zip(names, program.graph_signature.user_inputs, strict=True):
        rows = values[placeholder].shape[0]
        if isinstance(rows, int) or rows.node.expr.is_number:
            raise Error(
                f"the module fixes the batch of '{name}' at {rows}; where it needs the batch, "
                "write x.shape[0], not a number or int(x.shape[0]), and do not loop over the rows"
            )
        allowed = program.range_constraints.get(rows.node.expr)
        # Tracing takes every open dimension to be at least 2.
        if allowed is not None and (allowed.lower > 2 or allowed.upper.is_Integer):
            most = allowed.upper if allowed.upper.is_Integer else "any number of"
            warnings.warn(
                f"the module branches on its batch, and the export holds for {allowed.lower} to "
                f"{most} rows; for another batch, give an example of that size",
                stacklevel=4,
            )
