"""Takes PyTorch models, data and chats to the partita trainer, and trained weights back."""

from importlib import import_module
from typing import TYPE_CHECKING

from partita._errors import Error

if TYPE_CHECKING:
    from partita._commands import evaluate, plan, train
    from partita._convert.pipeline import convert
    from partita._data import write_dataset, write_tensors
    from partita._export import export
    from partita._load import load_into
    from partita._prepare.pipeline import prepare
    from partita._tokens import write_tokens
else:
    # Each is imported when it is first used, so that `prepare` runs without PyTorch.
    _HOMES = {
        "convert": "_convert.pipeline",
        "evaluate": "_commands",
        "export": "_export",
        "load_into": "_load",
        "plan": "_commands",
        "prepare": "_prepare.pipeline",
        "train": "_commands",
        "write_dataset": "_data",
        "write_tensors": "_data",
        "write_tokens": "_tokens",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'partita' has no attribute {name!r}")
        return getattr(import_module(f"partita.{_HOMES[name]}"), name)

    def __dir__():
        return [*globals(), *_HOMES]


__all__ = [
    "Error",
    "convert",
    "evaluate",
    "export",
    "load_into",
    "plan",
    "prepare",
    "train",
    "write_dataset",
    "write_tensors",
    "write_tokens",
]
