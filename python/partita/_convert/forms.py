"""How files hold each parameter, found by following transformers as it saves."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import conversion_mapping, core_model_loading

from partita._convert.model import Skeleton
from partita._convert.recorder import Layout
from partita._errors import Error

_loading: Any = core_model_loading

# As the file's metadata gives it. docs/formats.md has the fields.
Form = dict[str, Any]


@dataclass(frozen=True)
class _Piece:
    name: str  # Of the stored tensor.
    view: Tensor  # Of the parameter.
    rows: tuple[int, int] | None = None  # If it is only some rows: the first, and how many in all.
    shape: Sequence[int] = ()  # Of the stored tensor, if it joins some of the view's dimensions.


def find_forms(
    skeleton: Skeleton, folder: Path, names: list[str], layouts: Mapping[str, Layout]
) -> dict[str, list[Form]]:
    """The form to save comes first."""
    forms: dict[str, list[Form]] = {name: [] for name in names}
    for index, conversions in enumerate(_conventions(skeleton.module, folder)):
        tensors, pieces = _saved(skeleton, conversions)
        for name in names:
            for alias in name, *skeleton.tied[name]:
                declared = layouts[name](tensors[alias]) if name in layouts else tensors[alias]
                form = _form(declared, pieces.get(_key(declared), []))
                if form is None and index == 0 and alias == name:
                    raise Error(f"transformers rearranges '{name}' in a way that partita cannot")
                if form is not None and form not in forms[name]:
                    forms[name].append(form)
    return forms


def _conventions(model: Any, folder: Path) -> Iterator[list[Any] | None]:
    """Lists of transformers' conversions. None is what it uses for a model that it did not load."""
    if stored := _stored_names(folder):
        known = conversion_mapping.get_model_conversion_mapping(model)
        renamings = [x for x in known if isinstance(x, _loading.WeightRenaming)]
        converters = [x for x in known if isinstance(x, _loading.WeightConverter)]
        for name in sorted(stored, key=_loading.dot_natural_key):
            _loading.rename_source_key(name, renamings, converters)
        yield [x for x in known if x.was_used()]
    yield None
    yield conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    yield conversion_mapping.get_model_conversion_mapping(model)
    yield []


def _stored_names(folder: Path) -> list[str]:
    """Empty if the weights are absent or unreadable, which only training has to report."""
    try:
        if (folder / "model.safetensors").is_file():
            with safe_open(folder / "model.safetensors", "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
                return list(file.keys())
        return list(
            json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        )
    except (OSError, SafetensorError, ValueError, LookupError, TypeError):
        return []


def _key(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


class _KeepingViews(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Copies nothing, so that strides tell where each element comes from."""

    def __init__(self) -> None:
        super().__init__()
        self.joined: dict[Tensor, list[Tensor]] = {}
        self.reshaped: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat and all(x.shape[1:] == result.shape[1:] for x in args[0]):
            self.joined[result] = [x for x in args[0] if len(x)]
        if func is Tensor.reshape and _key(result) != _key(args[0]):
            self.reshaped[result] = args[0]
        return result


def _saved(
    skeleton: Skeleton, conversions: list[Any] | None
) -> tuple[dict[str, Tensor], dict[int, list[_Piece]]]:
    """A tensor for each name in memory, and by its storage the pieces that are saved of it."""
    tensors = {
        alias: torch.empty(x.shape, device="meta")
        for name, x in skeleton.stored.items()
        for alias in (name, *skeleton.tied[name])
    }
    model, views = skeleton.module, _KeepingViews()
    with mock.patch.object(model, "_weight_conversions", conversions, create=True), views:
        saved = _loading.revert_weight_conversion(model, dict(tensors))
    pieces: dict[int, list[_Piece]] = {}
    for name, x in saved.items():
        if x in views.reshaped:
            view = views.reshaped[x]
            pieces.setdefault(_key(view), []).append(_Piece(name, view, shape=x.shape))
            continue
        first, parts = 0, views.joined.get(x, [x])
        for part in parts:
            rows = (first, len(x)) if len(parts) > 1 else None
            pieces.setdefault(_key(part), []).append(_Piece(name, part, rows))
            first += len(part) if rows else 0
    return tensors, pieces


def _form(parameter: Tensor, pieces: list[_Piece]) -> Form | None:
    if not pieces or sum(piece.view.numel() for piece in pieces) != parameter.numel():
        return None
    pieces = sorted(pieces, key=lambda piece: int(piece.view.storage_offset()))
    first = pieces[0]
    if any(piece.shape for piece in pieces):
        dims = _joined_dims(parameter, first) if len(pieces) == 1 else None
        return None if dims is None else {"name": first.name, "dims": dims}
    are_rows = all(
        piece.view.shape[1:] == parameter.shape[1:] and piece.view.stride() == parameter.stride()
        for piece in pieces
    )
    if any(piece.rows for piece in pieces):
        return {"name": first.name, "rows": first.rows} if are_rows and len(pieces) == 1 else None
    if are_rows:
        runs = [(piece.name, len(piece.view)) for piece in pieces] if pieces[1:] else None
        return {"pieces": runs} if runs else {"name": first.name}
    if len(pieces) == 1:
        dims = _dims(parameter, first.view, 0)
        return None if dims is None else {"name": first.name, "dims": dims}
    return _form_by_expert(parameter, pieces)


def _form_by_expert(parameter: Tensor, pieces: list[_Piece]) -> Form | None:
    experts = len(parameter)
    count = len(pieces) // experts
    has_projections = parameter.dim() > 1 and parameter.shape[1] == count
    dims = _dims(parameter, pieces[0].view, 2 if count > 1 and has_projections else 1)
    start, _, _ = pieces[0].name.rpartition(".0.")
    endings = [piece.name.removeprefix(f"{start}.0") for piece in pieces[:count]]
    expected = [
        (f"{start}.{expert}{ending}", expert * parameter.stride(0) + i * parameter.stride(1))
        for expert in range(experts)
        for i, ending in enumerate(endings)
    ]
    if dims is None or expected != [(piece.name, piece.view.storage_offset()) for piece in pieces]:
        return None
    return {"name": f"{start}.", "endings": endings, "dims": dims}


def _joined_dims(parameter: Tensor, piece: _Piece) -> list[list[int]] | None:
    axes = [axis for dim in _dims(parameter, piece.view, 0) or [] for axis in dim]
    dims: list[list[int]] = []
    for extent in piece.shape:
        dims.append([])
        while axes and math.prod(parameter.shape[axis] for axis in dims[-1]) < extent:
            dims[-1].append(axes.pop(0))
    fits = [math.prod(parameter.shape[axis] for axis in dim) for dim in dims] == list(piece.shape)
    return dims if fits and not axes else None


def _dims(parameter: Tensor, view: Tensor, first_axis: int) -> list[list[int]] | None:
    """For each dimension of the view, the axes of the parameter that it joins, outermost first."""
    left = list(range(first_axis, parameter.dim()))
    dims = []
    for extent, stride in zip(view.shape, view.stride(), strict=True):
        axes: list[int] = []
        covered = 1
        while covered < extent:
            fitting = (a for a in left if parameter.stride(a) == stride * covered)
            if (axis := next((a for a in fitting if parameter.shape[a] > 1), None)) is None:
                return None
            left.remove(axis)
            axes.insert(0, axis)
            covered *= parameter.shape[axis]
        if covered != extent:
            return None
        dims.append(axes)
    if any(parameter.shape[axis] > 1 for axis in left) or not dims:
        return None
    dims[min(1, len(dims) - 1) if first_axis == 0 else 0][:0] = left
    return dims
