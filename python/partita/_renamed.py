"""Undoes what `torch.onnx.export` does to weights' names and layouts, where the graph proves it.

Shapes are never taken as evidence: many weights have the same one, and some are square.
"""

import re
from collections import defaultdict

import onnx_ir as ir
from torch import Tensor, nn

from partita import _notes

# A name in the file, a name in the module, and the values in the module's layout.
Match = tuple[str, str, Tensor]


def match_by_graph(
    graph: ir.Graph, stored: dict[str, Tensor], module: nn.Module, names: set[str]
) -> list[Match]:
    """Leaves out the graph's own constants. What it cannot place keeps its name in the file."""
    listed = _notes.listed_parameters(graph)
    layers = _Layers(module)
    matches = []
    for name, values in stored.items():
        value = graph.initializers.get(name)
        if value is None:
            matches.append((name, name, values))
            continue
        # The older exporter stores equal tensors once, and copies that one to the others' names.
        copies = [node.outputs[0] for node in value.consumers() if node.op_type == "Identity"]
        for alias in [value, *copies]:
            if alias.name in names:
                matches.append((name, str(alias.name), values))
            elif origins := (layers.read_by(alias) if listed is None else _transposed(alias)):
                matches += [(name, origin, values.t()) for origin in origins]
            elif alias is value and _may_train(value, values, listed):
                matches.append((name, name, values))
    return matches


def _may_train(value: ir.Value, values: Tensor, listed: set[str] | None) -> bool:
    if listed is None:
        return bool(values.numel() > 1)
    # So the exporter names the bias that it adds to a layer when it folds BatchNorm into it.
    origins = {str(value.name).removesuffix("_bias"), value.name, *_notes.folded_from(value)}
    return bool(origins & listed)


def _transposed(value: ir.Value) -> list[str]:
    """The default exporter notes what it folded. `val_N` is a linear layer's own transpose."""
    origins = _notes.folded_from(value)
    is_matrix = value.const_value is not None and len(value.const_value.shape) == 2
    is_transpose = re.fullmatch(r"t(_\d+)?|val_\d+", str(value.name)) and is_matrix
    return list(origins) if is_transpose and len(origins) == 1 and _products(value) else []


def _products(value: ir.Value) -> list[ir.Node]:
    return [node for node, operand in value.uses() if node.op_type == "MatMul" and operand == 1]


def _scopes_of(path: str) -> list[str]:
    """The older exporter's words for a module and those around it: `a.0.b` is a, a.0 and b."""
    scopes: list[str] = []
    for part in path.split(".") if path else []:
        scopes.append(f"{scopes[-1]}.{part}" if part.isdigit() and scopes else part)
    return scopes


class _Layers:
    """Finds the linear layer that the older exporter named a product after."""

    def __init__(self, module: nn.Module) -> None:
        weights = {nn.Linear.forward: "weight", nn.MultiheadAttention.forward: "in_proj_weight"}
        self.by_scope: dict[str, list[tuple[list[str], str]]] = defaultdict(list)
        for path, part in module.named_modules(remove_duplicate=False):
            if weight := weights.get(type(part).forward):
                scopes = _scopes_of(path)
                self.by_scope["".join(scopes[-1:])].append((scopes, f"{path}.{weight}".lstrip(".")))

    def read_by(self, value: ir.Value) -> list[str]:
        if not str(value.name).startswith("onnx::MatMul_"):
            return []
        found = (self._named(str(node.name).split("/")[1:-1]) for node in _products(value))
        return [weight for weight in found if weight]

    def _named(self, called: list[str]) -> str | None:
        """A node's name has the modules that were called, which containers are not."""
        fits = defaultdict(list)
        for scopes, weight in self.by_scope["".join(called[-1:])]:
            remaining = iter(scopes)
            if all(scope in remaining for scope in called):
                fits[len(scopes)].append(weight)
        closest = fits[min(fits)] if fits else []
        return closest[0] if len(closest) == 1 else None
