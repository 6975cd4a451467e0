"""A call of a module's `forward`, with a name for each tensor in it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from partita._errors import Error

ExampleInputs: TypeAlias = Tensor | Sequence[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]
    leaves: list[Any]  # The tensors of `inputs` in order, among arguments that stay as they are.
    structure: pytree.TreeSpec

    def call(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        """Calls the module with `tensors` in place of the example's."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return module(*args, **kwargs)


def read_example(module: nn.Module, example_inputs: ExampleInputs) -> Example:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(example_inputs, Mapping):
        kwargs = dict(example_inputs)
    elif isinstance(example_inputs, tuple | list):
        args = tuple(example_inputs)
    else:
        args = (example_inputs,)
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Error(
            f"the example does not fit {type(module).__name__}.forward"
            f"({', '.join(signature.parameters)}): {error}; give a tensor, a tuple of its "
            "arguments, or a dict of them by name"
        ) from None

    positions = _positional_names(signature, len(args))
    leaves, structure = pytree.tree_flatten_with_path((args, kwargs))
    inputs = {}
    for path, leaf in leaves:
        first, *rest = (_key_of(entry) for entry in path[1:])
        name = ".".join(map(str, [positions[first] if args else first, *rest]))
        if isinstance(leaf, Tensor):
            inputs[name] = leaf
        elif isinstance(leaf, np.ndarray | Mapping):
            raise Error(
                f"the example's '{name}' is of type {type(leaf).__name__}; give tensors, "
                "alone or in plain dicts, lists and tuples"
            )
    return Example(_with_open_batch(inputs), [leaf for _, leaf in leaves], structure)


def _key_of(entry: Any) -> Any:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    return entry.key if isinstance(entry, pytree.MappingKey) else entry.name


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            return names + [f"{name}.{i}" for i in range(count - len(names))]
        names.append(name)
    return names


def _with_open_batch(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies, since tracing merges inputs that are one tensor, and fixes a dimension of 1."""
    if not inputs:
        raise Error('the example holds no tensor; with a tokenizer, pass return_tensors="pt"')
    rows = {tuple(tensor.shape[:1]) for tensor in inputs.values()}
    if len(rows) > 1 or rows & {(), (0,)}:
        shapes = ", ".join(f"'{name}' is {list(tensor.shape)}" for name, tensor in inputs.items())
        raise Error(
            f"every input must have the batch as its first dimension, but {shapes}; "
            "make what all rows share a buffer of the module"
        )
    copies = 2 if rows == {(1,)} else 1
    return {name: torch.cat([x.detach()] * copies).contiguous() for name, x in inputs.items()}
