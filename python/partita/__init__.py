"""Takes PyTorch models and data to the partita trainer, and trained weights back."""

from partita._data import write_dataset, write_tensors
from partita._errors import Error
from partita._export import export
from partita._load import load_into
from partita._tokens import write_tokens

__all__ = ["Error", "export", "load_into", "write_dataset", "write_tensors", "write_tokens"]
