"""Finds what only long rows would show: the end of a table of positions, and thresholds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from partita._convert.run import run
from partita._convert.tracing import Trace
from partita._convert.values import IDS, PARAMETER, POSITIONS, SIZES, Value, uniform, upstream
from partita._convert.writer import write_graph
from partita._errors import Error

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_THRESHOLDS = _COMPARISONS | {"Floor", "Ceil", "Round", "Mod", "Min", "Max", "Clip"}
# How far lengths are tried, where a value grows with the length and where with its square.
_FARTHEST, _FARTHEST_SQUARED = 1 << 17, 1 << 10


def longest_with_positions(trace: Trace, token: int, shortest: int) -> int:
    """partita reads zeros past a table's end, where PyTorch would fail. 0 if `shortest` is past."""
    weighted, growing, lookups = set[Value](), set[Value](), []
    for value in upstream([trace.logits]):
        if value.op == PARAMETER or weighted.intersection(value.operands):
            weighted.add(value)
        is_count = value.op == "CumSum" or value.attributes.get("name") == POSITIONS
        if is_count or _is_place(value, trace) or growing.intersection(value.operands):
            growing.add(value)
        if value.op in ("Gather", "GatherElements"):
            table, index = value.operands
            extent = table.shape[value.attributes["axis"]]
            may_pass_end = isinstance(extent, int) and not _is_clamped(index, extent)
            if index in growing and index not in weighted and may_pass_end:
                lookups.append((index, extent))

    def fit(indices: list[Tensor]) -> bool:
        pairs = zip(indices, lookups, strict=True)
        return all(bool(((x < extent) & (x >= -extent)).all()) for x, (_, extent) in pairs)

    return _longest(trace, [index for index, _ in lookups], token, shortest, fit)


def longest_with_documents(trace: Trace, token: int, checked: int) -> int:
    """Up to where no threshold on a token's place in the row, or on the row's length, is passed.

    A packed row then computes nothing that it did not at the `checked` length.
    """
    of_data, places, thresholds = set[Value](), set[Value](), []
    for value in upstream([trace.logits]):
        is_data = value.op == PARAMETER or value.attributes.get("name") == IDS
        if is_data or of_data.intersection(value.operands):
            of_data.add(value)
    # The masks of our own are left out, with all that only they need.
    needed = {trace.logits}
    for value in reversed(upstream([trace.logits])):
        if value in needed and value not in trace.recording.knows_documents:
            needed.update(value.operands)
    for value in sorted(needed - of_data - trace.recording.knows_documents, key=lambda x: x.order):
        count = sum(operand in places for operand in value.operands)
        if count == 2 and value.op in _COMPARISONS | {"Sub"}:
            continue  # The distance between two tokens is the same wherever their document lies.
        is_division = value.op in ("Div", "Cast") and value.dtype == torch.int64
        if count and (value.op in _THRESHOLDS or is_division):
            thresholds.append(value)
        elif count or value.op == "CumSum" or _is_place(value, trace):
            places.add(value)
    first: list[Tensor] = []

    def stay(values: list[Tensor]) -> bool:
        first[:] = first or [x.flatten()[:1] for x in values]
        return all(bool((x == start).all()) for x, start in zip(values, first, strict=True))

    return _longest(trace, thresholds, token, checked, stay)


def _is_clamped(index: Value, extent: int) -> bool:
    while index.op in ("Reshape", "Expand", "Transpose"):
        index = index.operands[0]
    bounds = [uniform(x) for x in index.operands[1:]] if index.op == "Clip" else []
    return len(bounds) == 2 and all(x is not None and -extent <= x < extent for x in bounds)


def _is_place(value: Value, trace: Trace) -> bool:
    sizes = value.shape if value.op == "Range" else value.attributes.get("numbers", ())
    is_source = value.op == "Range" or (value.op == SIZES and not value.shape)
    return is_source and any(map(trace.recording.sizes.counts_tokens, sizes))


def _longest(
    trace: Trace,
    values: Sequence[Value],
    token: int,
    shortest: int,
    test: Callable[[list[Tensor]], bool],
) -> int:
    """The last length from `shortest` on at which the values pass the test, or 0."""
    if not values:
        return trace.lengths[-1]
    sizes = trace.recording.sizes
    graph = write_graph(values, sizes)

    def passes(length: int) -> bool:
        try:
            return test(run(graph, torch.full((1, length), token), {}))
        except Error:  # A look-up on the way is past the end of its own table.
            return False

    is_squared = any(sum(map(sizes.counts_tokens, x.shape)) > 1 for x in upstream(values))
    farthest = max(_FARTHEST_SQUARED if is_squared else _FARTHEST, sizes.length)
    farthest = min(farthest, trace.lengths[-1])
    if not passes(shortest):
        return 0
    good, bad = shortest, farthest + 1
    while good + 1 < bad:
        length = min(2 * good, farthest) if bad > farthest else (good + bad) // 2
        good, bad = (length, bad) if passes(length) else (good, length)
    return good
