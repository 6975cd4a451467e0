"""Reads weights. Those in safetensors or external data are mapped into memory, not copied."""

import json
import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from partita._errors import Error

_INDEX = "model.safetensors.index.json"


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Reads a file, an index of shards, or a Hugging Face folder with either."""
    if path.is_dir():
        single = path / "model.safetensors"
        path = path / _INDEX if (path / _INDEX).exists() and not single.exists() else single
    if path.suffix.lower() != ".json":
        return _read_shard(path)
    try:
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Error(f"{path} is not an index of safetensors files; give their folder") from None
    return {
        name: x for shard in sorted(shards) for name, x in _read_shard(path.parent / shard).items()
    }


def _read_shard(path: Path) -> dict[str, Tensor]:
    try:
        tensors: dict[str, Tensor] = load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise Error(
            f"{path} cannot be read as safetensors ({error}); give what partita train --save wrote"
        ) from None
    return tensors


def read_graph(path: Path) -> ir.Graph:
    try:
        return ir.load(path, format="protobuf").graph
    except (DecodeError, FileNotFoundError) as error:
        raise Error(f"{path} cannot be read as ONNX ({error}); save or copy it again") from None


def read_initializers(graph: ir.Graph, path: Path) -> dict[str, Tensor]:
    """The float ones, since no others train."""
    tensors = {}
    for name, value in graph.initializers.items():
        stored = value.const_value
        if stored is None or not stored.dtype.is_floating_point():
            continue
        try:
            array = stored.numpy()
        except (OSError, ValueError) as error:
            raise Error(
                f"{path}: '{name}' cannot be read ({error}); keep the file with its external data"
            ) from None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            if stored.dtype == ir.DataType.BFLOAT16:
                tensors[name] = torch.from_numpy(array.view("uint16")).view(torch.bfloat16)
            else:
                tensors[name] = torch.from_numpy(array)
    return tensors
