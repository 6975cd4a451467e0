"""The operators of partita's own domain in ONNX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from partita._convert.recorder import apply
from partita._convert.values import DOMAIN, Size

OPERATORS: dict[str, "Operator"] = {}


@dataclass(frozen=True)
class Operator:
    """Both functions take the inputs, with None for an absent one, and the attributes by name."""

    name: str
    compute: Callable[..., Tensor]  # In plain PyTorch, for the check.
    shape: Callable[..., Sequence[Size]]  # Of the result, which is a float.
    # Whether partita itself keeps the documents apart, so that `compute` gets `document_starts`.
    gets_documents: bool = False

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def __call__(self, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """Adds the operator to the trace."""
        shape = self.shape(*inputs, **attributes)
        return apply(f"{DOMAIN}.{self.name}", inputs, shape, torch.float32, **attributes)
