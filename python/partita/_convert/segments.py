"""Rows that are cut into runs by counts in the data, multiplied run by run, and joined again.

Some families route their experts so. A graph has no such shapes, so here each run stands for all
the rows, and the join picks from each those that are its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from partita._convert.recorder import RECORDING, UNROUTED
from partita._errors import Error

DEPENDS_ON_DATA = "what its code does next depends on the values in a tensor"


class Counts:
    """What `tolist()` gives for a vector of the data. Only `split` can use it."""

    def __init__(self, counts: Tensor) -> None:
        self.counts = counts

    def __iter__(self, *_: Any) -> Any:
        raise Error(DEPENDS_ON_DATA)

    __getitem__ = __bool__ = __eq__ = __iter__


@dataclass(frozen=True)
class _Run:
    rows: Tensor
    counts: Counts
    index: int

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        if func in (functional.linear, torch.matmul) and isinstance(first, _Run):
            return replace(first, rows=func(first.rows, *rest, **(kwargs or {})))
        if func is torch.cat and [*rest, *(kwargs or {}).values()] in ([], [0]):
            return _join(first)
        raise Error(DEPENDS_ON_DATA)


def split(x: Tensor, counts: Counts, dim: int = 0) -> list[_Run]:
    if dim != 0 or x.dim() != 2:
        raise Error(DEPENDS_ON_DATA)
    return [_Run(x, counts, index) for index in range(counts.counts.shape[0])]


def _join(runs: Sequence[Any]) -> Tensor:
    if not all(isinstance(run, _Run) and run.index == i for i, run in enumerate(runs)):
        raise Error(DEPENDS_ON_DATA)
    counts = runs[0].counts.counts
    if len(runs) != counts.shape[0] or any(a.counts is not b.counts for a, b in pairwise(runs)):
        raise Error(DEPENDS_ON_DATA)
    RECORDING.get().warnings.append(UNROUTED)
    joined: Tensor = runs[0].rows
    places = torch.arange(joined.shape[0]).unsqueeze(1)
    for start, run in zip(counts.cumsum(0).unbind(), runs[1:], strict=False):
        joined = torch.where(places >= start, run.rows, joined)
    return joined
