"""Puts trained weights back into a module."""

from pathlib import Path

import torch
from torch import Tensor, nn

from partita._errors import Error, some_of
from partita._files import PathLike
from partita._renamed import Match, match_by_graph
from partita._tensors import first_names, named_tensors, unwrapped
from partita._weight_files import read_graph, read_initializers, read_safetensors


def load_into(module: nn.Module, weights: PathLike, *, exported: PathLike | None = None) -> None:
    """Copies trained weights and BatchNorm's statistics into `module`: all of them, or none.

    The module's tensors keep their identity, ties, types and devices. Frozen parameters and
    buffers that `weights` lacks keep their values.

    Args:
        module: Has the structure of the one that was exported.
        weights: What `partita train --save` wrote: safetensors, a folder or an ONNX file.
        exported: The ONNX file that was trained. Only safetensors from a model that
            `torch.onnx.export` wrote need it, to find the weights that it renamed and transposed.

    Raises:
        Error: If the two differ. It names each kind of difference.
    """
    module = unwrapped(module)
    tensors = named_tensors(module)
    path = Path(weights)
    if path.suffix.lower() == ".onnx":
        graph = read_graph(path)
        matches = match_by_graph(graph, read_initializers(graph, path), module, set(tensors))
    elif exported is not None:
        graph = read_graph(Path(exported))
        matches = match_by_graph(graph, read_safetensors(path), module, set(tensors))
    else:
        matches = [(name, name, values) for name, values in read_safetensors(path).items()]
    if not matches:
        raise Error(f"{weights} holds no weights; give what partita train --save wrote")
    if differences := _differences(matches, tensors):
        raise Error(
            f"{weights} does not fit this {type(module).__name__}, which is unchanged:"
            + "".join(f"\n- {difference}" for difference in differences)
        )
    with torch.no_grad():
        for _, name, values in matches:
            tensors[name].copy_(values)


def _differences(matches: list[Match], tensors: dict[str, Tensor]) -> list[str]:
    firsts = first_names(tensors)
    found: dict[str, Tensor] = {}
    unknown, reshaped, untied, overflowing = [], [], [], []
    for stored_name, name, values in matches:
        if name not in tensors:
            unknown.append(stored_name)
            continue
        target = tensors[name]
        earlier = found.setdefault(firsts[name], values)
        if values.shape != target.shape:
            reshaped.append(f"{name}: {list(values.shape)}, not {list(target.shape)}")
        elif earlier is not values and not earlier.equal(values):
            untied.append(firsts[name])
        elif _overflows(values, target.dtype):
            overflowing.append(name)
    missing = [
        n for n, x in tensors.items() if firsts[n] == n and x.requires_grad and n not in found
    ]
    complaints = [
        (
            unknown,
            "the module has no {}; if torch.onnx.export renamed them, pass its file as exported=, "
            "or use partita.export",
        ),
        (missing, "the file lacks {}; if they were frozen, call requires_grad_(False) on them"),
        (reshaped, "the file has other shapes: {}"),
        (untied, "the file has copies of {} that trained apart; partita.export keeps them tied"),
        (overflowing, "{} would overflow the module's type; call float() on the module"),
    ]
    return [text.format(some_of(names)) for names, text in complaints if names]


def _overflows(values: Tensor, dtype: torch.dtype) -> bool:
    if values.dtype == dtype or not dtype.is_floating_point:
        return False
    return bool((values.to(dtype).isinf() & values.isfinite()).any())
