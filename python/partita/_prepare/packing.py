"""Decides which documents share a row."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

import numpy as np

_GOOD_FILL = 0.98


def _best_fit(lengths: Any, seq: int) -> Any:
    """Each document, longest first, goes to the row that it leaves the least room in."""
    row_of, rows = array("q"), 0
    rows_by_room: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))
    rooms: list[int] = []  # Those that some row has, in order.
    for length in map(int, lengths):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, rows = rows, seq, rows + 1
        else:
            room = rooms[at]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[at]
        row_of.append(row)
        if not rows_by_room[room - length]:
            insort(rooms, room - length)
        rows_by_room[room - length].append(row)
    return np.frombuffer(row_of, np.int64)


def _fullest(room: int, lengths: list[int], left: dict[int, int]) -> list[int]:
    """Of the lengths that are left, those whose sum comes closest to `room` from below."""
    sums, within = 1, (2 << room) - 1  # A bit for each sum that can be made.
    steps = []
    # Of those too long to join any other, only the longest counts, or the next if it is used up.
    fitting, joining = bisect_right(lengths, room), bisect_right(lengths, room - lengths[0])
    for at in chain(reversed(range(joining, fitting)[-2:]), reversed(range(joining))):
        length = lengths[at]
        for _ in range(min(left[length], room // length)):
            steps.append((length, sums))
            sums |= sums << length & within
        if sums >> room:
            break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen


def _row_by_row(lengths: Any, seq: int) -> Any:
    """Fills the longest document's row as well as can be, and repeats it while its lengths last."""
    distinct, counts = (each.tolist() for each in np.unique(lengths, return_counts=True))
    left = dict(zip(distinct, counts, strict=True))
    ends = dict(zip(distinct[::-1], np.cumsum(counts[::-1]).tolist(), strict=True))
    row_of, rows = np.empty(len(lengths), np.int64), 0
    while distinct:
        longest = distinct[-1]
        left[longest] -= 1
        row = Counter([longest, *_fullest(seq - longest, distinct, left)])
        left[longest] += 1
        repeats = min(left[length] // count for length, count in row.items())
        for length, count in row.items():
            start, taken = ends[length] - left[length], repeats * count
            row_of[start : start + taken] = rows + np.arange(taken) // count
            left[length] -= taken
            if not left[length]:
                del distinct[bisect_left(distinct, length)]
        rows += repeats
    return row_of


def pack(lengths: Any, seq: int) -> Any:
    """The row of each document. None may be longer than `seq`."""
    order = np.argsort(-lengths, kind="stable")
    best = _best_fit(lengths[order], seq)
    # Best fit leaves gaps where a row holds only a few documents, and none is short.
    if best.max() + 1 > np.ceil(lengths.sum() / (_GOOD_FILL * seq)):
        best = min(best, _row_by_row(lengths[order], seq), key=np.max)
    row_of = np.empty_like(best)
    row_of[order] = best
    return row_of
