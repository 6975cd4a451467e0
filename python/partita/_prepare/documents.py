"""Keeps documents on disk while their lengths decide the rows, and then writes the rows."""

import hashlib
import json
import os
import struct
from array import array
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from tqdm import tqdm

from partita._prepare.encoder import Tokens
from partita._prepare.packing import pack
from partita._prepare.summary import Written

Overlong = Literal["refuse", "cut", "drop"]

_NO_LABEL = -100
_SLAB_TOKENS = 1 << 18
_TYPE_NAMES = {"<i2": "I16", "<u2": "U16", "<i4": "I32"}


def _narrowest(least: int, most: int) -> str:
    return next(t for t in _TYPE_NAMES if np.iinfo(t).min <= least and most <= np.iinfo(t).max)


def _write_header(file: IO[bytes], types: dict[str, str], rows: int, seq: int) -> dict[str, int]:
    """Gives the place of each tensor. With the widest first, each is aligned."""
    entries, starts, start = {}, {}, 0
    for name, dtype in sorted(types.items(), key=lambda item: -np.dtype(item[1]).itemsize):
        end = start + rows * seq * np.dtype(dtype).itemsize
        entries[name] = {
            "dtype": _TYPE_NAMES[dtype],
            "shape": [rows, seq],
            "data_offsets": [start, end],
        }
        starts[name], start = start, end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    return {name: file.tell() + start for name, start in starts.items()}


class Documents:
    """In memory, each has only its place in the spool and a hash of its tokens."""

    def __init__(self, spool: IO[bytes], seed: int, vocabulary: int, padding: int) -> None:
        self._spool, self._seed, self._vocabulary, self._padding = spool, seed, vocabulary, padding
        self._bounds, self._hashes = array("q", [0]), array("Q")

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, tokens: Tokens) -> None:
        # A token that is not taught is stored as its complement, which is negative.
        self._spool.write(np.where(tokens.taught, tokens.ids, ~tokens.ids).tobytes())
        self._bounds.append(self._bounds[-1] + len(tokens))
        digest = hashlib.blake2b(b"%d " % self._seed + tokens.ids.tobytes(), digest_size=8).digest()
        self._hashes.append(int.from_bytes(digest, "little"))

    def split(self, eval_share: float) -> tuple[Any, Any]:
        """Those to train on and those held out, shuffled. Copies of one stay on the same side."""
        hashes = np.frombuffer(self._hashes, np.uint64)
        order = np.argsort(hashes, kind="stable")
        held = 0
        if eval_share:
            last = order[max(1, round(eval_share * len(self))) - 1]
            held = int(np.count_nonzero(hashes <= hashes[last]))
        return order[held:], order[:held]

    def _row(self, members: list[int], seq: int) -> tuple[Any, Any]:
        """Its stored tokens and its positions. The padding is one more document."""
        stored, positions, at = np.full(seq, ~self._padding, np.int32), np.arange(seq), 0
        for member in members:
            start, length = self._bounds[member], self._bounds[member + 1] - self._bounds[member]
            data = os.pread(self._spool.fileno(), 4 * length, 4 * start)
            stored[at : at + length] = np.frombuffer(data, np.int32)
            positions[at : at + length] -= at
            at += length
        positions[at:] -= at
        return stored, positions

    def write(self, chosen: Any, seq: int, draft: Path, name: Path) -> Written:
        self._spool.flush()
        lengths = np.diff(np.frombuffer(self._bounds, np.int64))[chosen]
        row_of = pack(lengths, seq)
        rows = int(row_of.max()) + 1
        # Packing goes by length, so the rows are shuffled.
        row_of = np.random.RandomState(self._seed % 2**32).permutation(rows)[row_of]
        members = chosen[np.argsort(row_of, kind="stable")]
        firsts = np.concatenate([[0], np.bincount(row_of).cumsum()])
        types = {
            "input_ids": _narrowest(0, self._vocabulary - 1),
            "position_ids": _narrowest(0, seq - 1),
            "labels": _narrowest(_NO_LABEL, self._vocabulary - 1),
        }
        taught, step = 0, max(1, _SLAB_TOKENS // seq)
        bar = tqdm(desc="Writing", total=rows, unit=" rows", leave=False, disable=None)
        with draft.open("wb") as file, bar:
            starts = _write_header(file, types, rows, seq)
            for top in range(0, rows, step):
                slab = [
                    self._row(members[firsts[row] : firsts[row + 1]].tolist(), seq)
                    for row in range(top, min(top + step, rows))
                ]
                stored, positions = map(np.stack, zip(*slab, strict=True))
                # No document's first token is taught, so no label crosses into the next.
                labels = np.roll(np.where(stored < 0, _NO_LABEL, stored), -1, axis=1)
                ids = np.where(stored < 0, ~stored, stored)
                for (tensor, dtype), values in zip(
                    types.items(), (ids, positions, labels), strict=True
                ):
                    file.seek(starts[tensor] + top * seq * np.dtype(dtype).itemsize)
                    file.write(values.astype(dtype).tobytes())
                taught += int(np.count_nonzero(stored >= 0))
                bar.update(len(slab))
        return Written(name, len(chosen), rows, seq, int(lengths.sum()), taught)
