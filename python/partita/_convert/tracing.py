"""Runs a model's code on tensors without elements."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from partita._convert.attention import attention_operators
from partita._convert.dispatch import recorded_calls
from partita._convert.experts import experts_operators
from partita._convert.model import Skeleton, holding, logits_of
from partita._convert.precision import float32_told_apart
from partita._convert.recorder import RECORDING, Recording, Traced, constant, kind_of, read, refused
from partita._convert.recurrent import recurrent_operators
from partita._convert.sizes import Sizes
from partita._convert.values import IDS, PARAMETER, POSITIONS, Value, is_open, same
from partita._errors import Error

# Each takes the model, and puts operators of ours in place of its functions while it is open.
_REPLACEMENTS: list[Callable[[Any], AbstractContextManager[Any]]] = [
    lambda model: experts_operators(),
    recurrent_operators,
    float32_told_apart,
]

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent.parent)


class SequenceNeeded(Error):
    """No one graph serves all the usual lengths."""


@dataclass(frozen=True)
class Habits:
    """What a real run has shown of the model."""

    takes_positions: bool
    usual_attention: set[nn.Module]


@dataclass(frozen=True)
class Trace:
    logits: Value
    recording: Recording
    lengths: range  # At which the code takes the same path.


def trace(skeleton: Skeleton, habits: Habits, length: int, must_be_open: bool) -> Trace:
    recording = Recording(Sizes(length))
    sizes = recording.sizes
    with ExitStack() as stack:
        stack.callback(RECORDING.reset, RECORDING.set(recording))
        stack.enter_context(attention_operators(habits.usual_attention))
        for replacement in _REPLACEMENTS:
            stack.enter_context(replacement(skeleton.module))
        stack.enter_context(_following_modules(skeleton.module, recording, must_be_open))
        stack.enter_context(recorded_calls())
        parameters = {name: _parameter(skeleton, name) for name in skeleton.stored}
        stack.enter_context(holding(skeleton, parameters, partial(_buffer, skeleton)))
        positions = recording.input(POSITIONS) if habits.takes_positions else None
        try:
            logits = read(logits_of(skeleton.module, recording.input(IDS), positions))
        except SequenceNeeded:
            raise
        except Exception as error:
            cause = error if isinstance(error, Error) else f"its code fails: {describe(error)}"
            raise Error(f"{cause}{_place(error, recording.module)}") from error
    if len(logits.shape) != 3 or not same(logits.shape[:1], [sizes.batch]):
        raise Error("its logits are not one vector for each token")
    return Trace(logits, recording, sizes.lengths())


def _parameter(skeleton: Skeleton, name: str) -> Traced:
    x, notes = skeleton.stored[name], {"name": name, "trained": skeleton.is_trained(name)}
    return Traced(Value(PARAMETER, (), tuple(x.shape), kind_of(x.dtype), "", notes))


def _buffer(skeleton: Skeleton, x: Tensor) -> Tensor:
    if x not in skeleton.unset:
        return constant(x)
    name = next(name for name, buffer in skeleton.module.named_buffers() if buffer is x)
    return refused(x.shape, x.dtype, f"`_init_weights` gives the buffer '{name}' no values")


@contextmanager
def _following_modules(model: Any, recording: Recording, must_be_open: bool) -> Iterator[None]:
    paths = {module: path for path, module in model.named_modules()}
    call = nn.Module._call_impl

    def call_within(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer, recording.module = recording.module, paths.get(module, recording.module)
        result = call(module, *args, **kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        if must_be_open and not is_open(recording.sizes.sequence):
            raise SequenceNeeded(f"its code loops over the sequence, in '{recording.module}'")
        recording.module = outer
        return result

    with mock.patch.object(nn.Module, "_call_impl", call_within):
        yield


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _place(error: BaseException, module: str) -> str:
    """Such as: (in 'model.layers.0', modeling_x.py, line 12)."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not any(map(Path(x.filename).is_relative_to, _LIBRARIES))]
    words = [f"in '{module}'"] if module else []
    words += [f"{Path(x.filename).name}, line {x.lineno}" for x in own[-1:]]
    return f" ({', '.join(words)})" if words else ""
