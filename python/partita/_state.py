"""Runs a module without leaving a mark."""

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def in_training(module: nn.Module) -> Iterator[None]:
    """Then restores the modes, the attributes, and the contents of those that are containers."""
    # One that is in training mode already may hold parts in eval mode on purpose.
    switches = not module.training
    holders: list[Any] = [vars(part) for part in module.modules()]
    holders += [x for held in holders for x in held.values() if _is_container(x)]
    before = [(holder, copy.copy(holder)) for holder in holders]
    try:
        if switches:
            module.train()
        yield
    finally:
        if switches:
            module.eval()  # A module may do more in these two than set a flag.
        for holder, saved in before:
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(saved)


def _is_container(x: object) -> bool:
    """Other subclasses may not take their own contents back."""
    return type(x) in (dict, list, set, OrderedDict, defaultdict)


@contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
