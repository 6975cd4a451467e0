"""Writes rows of data as safetensors, a few at a time."""

import json
import math
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from partita._errors import Error, some_of
from partita._files import PathLike, refuse_source, staged

_SLAB_ELEMENTS = 1 << 20
_MAX_ROWS = 1 << 56
_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}

Batch = dict[str, Tensor]


def write_tensors(path: PathLike, tensors: Mapping[str, Any]) -> int:
    """Writes a data file from tensors or arrays that have their rows first.

    Args:
        path: Appears whole or not at all.
        tensors: One for each input of the model, under its name, and one called "labels". A
            causal language model's labels may be left out, or be as transformers has them.

    Returns:
        The number of rows.
    """
    # Arrays stay as they are until they are cut, as they may be mapped from a file.
    whole = {
        name: values if isinstance(values, np.ndarray) else _as_tensor(values, f"'{name}'")
        for name, values in tensors.items()
    }
    refuse_source(
        path, (x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr() for x in whole.values())
    )
    rows = _count_rows(whole, "the tensors")
    step = max(1, _SLAB_ELEMENTS // max(1, sum(math.prod(x.shape[1:]) for x in whole.values())))
    slabs = (
        {name: _as_tensor(x[start : start + step], f"'{name}'") for name, x in whole.items()}
        for start in range(0, rows, step)
    )
    return _write(path, slabs)


def write_dataset(
    path: PathLike, dataset: "Dataset[Any] | Iterable[Any]", names: Sequence[str] | None = None
) -> int:
    """Writes a data file from rows that are read one at a time.

    Args:
        path: Appears whole or not at all.
        dataset: A Dataset of either style, any iterable of rows, or a DataLoader of batches of
            them. A row is a dict or a tuple of tensors, arrays, numbers or lists of numbers.
        names: What a tuple's items are called: the model's inputs, and "labels". Of a dict, the
            keys to keep; by default all.

    Returns:
        The number of rows.
    """
    if names is not None and (isinstance(names, str) or len(set(names)) != len(names)):
        raise Error(f'names={names!r} must be different names in a list, such as ["x", "labels"]')
    return _write(path, _batches(dataset, names))


def _batches(dataset: Any, names: Sequence[str] | None) -> Iterator[Batch]:
    batched = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    items = dataset
    # Iterating over such a Dataset would stop only at an IndexError, which it need not raise.
    if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset):
        items = map(dataset.__getitem__, range(len(items)))
    for index, item in enumerate(items):
        where = f"{'batch' if batched else 'row'} {index}"
        fields = _named_fields(item, names, where)
        tensors = {name: _as_tensor(x, f"'{name}' of {where}") for name, x in fields.items()}
        yield tensors if batched else {name: x[None] for name, x in tensors.items()}


def _named_fields(item: Any, names: Sequence[str] | None, where: str) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        if absent := [name for name in names or () if name not in item]:
            raise Error(f"{where} lacks {some_of(absent)}; it has {some_of(item)}")
        return {name: item[name] for name in names or item}
    values = item if isinstance(item, tuple | list) else [item]
    if names is None or len(names) != len(values):
        raise Error(
            f"{where} has {len(values)} items, and {len(names or ())} are named; "
            'name each, as in names=["x", "labels"]'
        )
    return dict(zip(names, values, strict=True))


def _as_tensor(values: Any, what: str) -> Tensor:
    try:
        if isinstance(values, np.ndarray):
            # PyTorch takes no array that is reversed, read-only or in another byte order.
            values = values.astype(values.dtype.newbyteorder("="), order="C")
        tensor = torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(
            f"{what} is not an array of numbers ({error}); convert it, or leave it out"
        ) from None
    if tensor.dtype not in _TYPE_NAMES:
        raise Error(f"{what} is of {tensor.dtype}; convert it to floats, integers or bool")
    return tensor


def _count_rows(tensors: Mapping[str, Any], what: str) -> int:
    rows = {tuple(x.shape[:1]) for x in tensors.values()}
    if len(rows) != 1 or rows == {()}:
        shapes = ", ".join(f"'{name}' is {list(x.shape)}" for name, x in tensors.items())
        raise Error(f"{what} must have one number of rows first, but {shapes or 'there are none'}")
    return int(rows.pop()[0])


@dataclass
class _Column:
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    file: IO[bytes]

    def append(self, values: Tensor, what: str) -> None:
        if values.shape[1:] != self.row_shape:
            raise Error(
                f"{what} has shape {list(values.shape[1:])}, but {list(self.row_shape)} in row 0; "
                "pad or cut all rows to one shape"
            )
        stored = values.cpu().to(self.dtype)
        if values.dtype != self.dtype and not stored.double().equal(values.cpu().double()):
            raise Error(
                f"{what} is of {values.dtype} and does not fit row 0's {self.dtype}; "
                "give all rows one type"
            )
        flat = torch.empty(stored.numel(), dtype=self.dtype)
        flat.view(stored.shape).copy_(stored)
        self.file.write(flat.view(torch.uint8).numpy().data)


def _header(columns: dict[str, _Column], rows: int) -> bytes:
    entries, start = {}, 0
    for name, column in columns.items():
        shape = [rows, *column.row_shape]
        end = start + math.prod(shape) * column.dtype.itemsize
        dtype = _TYPE_NAMES[column.dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    return json.dumps(entries).encode()


def _write(path: PathLike, batches: Iterator[Batch]) -> int:
    """A tensor's rows lie together, so all tensors but the first wait in files of their own."""
    if Path(path).suffix.lower() in (".bin", ".npy", ".txt"):
        raise Error(f"partita would read {path} as tokens; end the name in .safetensors")
    with staged(path) as draft, draft.open("wb") as file, ExitStack() as spools:
        columns: dict[str, _Column] = {}
        rows = header_bytes = 0
        for batch in batches:
            count = _count_rows(batch, f"the tensors at row {rows}")
            if not columns:
                # With the widest type first, every tensor starts at a multiple of its own width.
                for name, x in sorted(batch.items(), key=lambda item: -item[1].dtype.itemsize):
                    own = spools.enter_context(TemporaryFile(dir=draft.parent)) if columns else file
                    columns[name] = _Column(x.dtype, tuple(x.shape[1:]), own)
                header_bytes = (len(_header(columns, _MAX_ROWS)) + 7) // 8 * 8
                file.seek(8 + header_bytes)
            if odd := batch.keys() ^ columns.keys():
                raise Error(f"only one of rows 0 and {rows} has {some_of(sorted(odd))}")
            for name, column in columns.items():
                column.append(batch[name], f"'{name}' of row {rows}")
            rows += count
        if rows == 0:
            raise Error(f"there are no rows to write to {path}; a generator gives its rows once")
        for column in list(columns.values())[1:]:
            column.file.seek(0)
            shutil.copyfileobj(column.file, file)
            column.file.close()
        file.seek(0)
        file.write(struct.pack("<Q", header_bytes) + _header(columns, rows).ljust(header_bytes))
    return rows
