"""Writes traced values as a graph of ONNX."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from partita._convert.sizes import Sizes, fold
from partita._convert.values import (
    COMPLEX,
    DOMAIN,
    IDS,
    INPUT,
    PARAMETER,
    POSITIONS,
    REFUSED,
    SIZES,
    STARTS,
    STOP,
    TOP_INDICES,
    Formula,
    Size,
    Value,
    formula,
    upstream,
)
from partita._errors import Error
from partita._notes import STOP_GRADIENT

OPSETS = {"": 24, DOMAIN: 1}
IS_WIDE = "is_wide"  # In a node's `meta`, which is not saved.

_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.int64: ir.DataType.INT64,
    torch.bool: ir.DataType.BOOL,
}


def write_graph(outputs: Sequence[Value], sizes: Sizes) -> ir.Graph:
    """Its inputs are the ids, any other inputs that it reads, and then the parameters."""
    writer = _Writer(sizes)
    results = writer.write(outputs)
    order = {IDS: 0, POSITIONS: 1, STARTS: 2}
    inputs = sorted(writer.inputs.values(), key=lambda x: order.get(str(x.name), len(order)))
    return ir.Graph(inputs, results, nodes=writer.nodes, opset_imports=OPSETS, name="model")


def _declared(name: str, dtype: torch.dtype, shape: Sequence[Any]) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(_TYPES[dtype]), shape=ir.Shape(shape))


class _Writer:
    def __init__(self, sizes: Sizes, prefix: str = "v") -> None:
        self.sizes = sizes
        self.prefix = prefix
        self.nodes: list[ir.Node] = []
        sequence = formula(sizes.sequence)
        self.rows = ["batch", sequence if isinstance(sequence, int) else "sequence"]
        self.inputs = {IDS: _declared(IDS, torch.int64, self.rows)}
        self.written: dict[Value | None, ir.Value | None] = {None: None}
        self.known: dict[Any, ir.Value] = {}
        self.names: Counter[str] = Counter()
        self.module = ""

    def write(self, outputs: Sequence[Value]) -> list[ir.Value]:
        for value in upstream(outputs):
            if value not in self.written:
                self.module = value.module
                self.written[value] = self._value(value, [self.written[x] for x in value.inputs])
        return [result for value in outputs if (result := self.written[value]) is not None]

    def _value(self, value: Value, inputs: list[Any]) -> ir.Value:
        op, settings = value.op, dict(value.attributes)
        if op in (REFUSED, COMPLEX):
            raise Error(settings.get("reason", "its code needs complex numbers"))
        if op in (INPUT, PARAMETER):
            shape = self.rows if op == INPUT else value.shape
            declared = _declared(settings["name"], value.dtype, shape)
            if self.inputs.setdefault(settings["name"], declared).shape != declared.shape:
                raise Error(f"its code reads '{settings['name']}' as experts and in another way")
            return self.inputs[settings["name"]]
        if op == SIZES:
            numbers = settings["numbers"]
            return self._vector(numbers) if value.shape else self._scalar(numbers[0])
        if op == STOP:
            stop = self._node("Identity", inputs)
            stop.metadata_props[STOP_GRADIENT] = "1"
            return stop.outputs[0]
        if op == TOP_INDICES:
            k = self._vector([value.shape[settings["axis"]]])
            return self._node("TopK", [*inputs, k], settings, outputs=2).outputs[1]
        inputs += self._operands_for(value, settings)
        node = self._node(op, inputs, settings)
        node.meta[IS_WIDE] = value.is_wide
        return node.outputs[0]

    def _operands_for(self, value: Value, settings: dict[str, Any]) -> list[ir.Value]:
        """Takes from the settings what ONNX has as further inputs, and adds what it lacks."""
        if value.op == "Reshape":
            settings["allowzero"] = 1
        elif value.op == "Cast":
            settings["to"] = int(_TYPES[value.dtype])
        elif value.op == "Constant":
            settings["value"] = ir.Tensor(settings["value"].numpy())
        elif value.op == "Range":
            return [self._scalar(bound) for bound in (0, value.shape[0], 1)]
        elif value.op == "CumSum":
            return [self._scalar(settings.pop("axis"))]
        elif value.op == "Slice":
            axis, start, step = map(settings.pop, ("axis", "start", "step"))
            end = start + value.shape[axis] * step
            return [self._vector([bound]) for bound in (start, end, axis, step)]
        elif "axes" in settings:
            return [self._vector(settings.pop("axes"))]
        return [self._vector(value.shape)] if value.op in ("Reshape", "Expand") else []

    def _node(
        self, op: str, inputs: list[Any], settings: dict[str, Any] | None = None, outputs: int = 1
    ) -> ir.Node:
        domain, _, op = op.rpartition(".")
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        name = f"{self.module}/{op}".removeprefix("/")
        self.names[name] += 1
        name += f"_{self.names[name] - 1}" if self.names[name] > 1 else ""
        attributes = {
            key: self._formula(setting) if isinstance(setting, Formula) else setting
            for key, setting in (settings or {}).items()
        }
        results = [ir.Value(name=f"{self.prefix}{len(self.nodes)}_{i}") for i in range(outputs)]
        self.nodes.append(
            ir.node(op, inputs, attributes, domain=domain, outputs=results, name=name)
        )
        return self.nodes[-1]

    def _formula(self, given: Formula) -> ir.Graph:
        inner = _Writer(self.sizes, f"{self.prefix}{len(self.nodes)}_in_")
        inputs = [_declared(f"{inner.prefix}x{i}", x.dtype, []) for i, x in enumerate(given.inputs)]
        inner.written.update(zip(given.inputs, inputs, strict=True))
        results = inner.write([given.result])
        return ir.Graph(inputs, results, nodes=inner.nodes, name="formula")

    def _once(self, op: str, *inputs: ir.Value, **settings: Any) -> ir.Value:
        key = (op, *map(id, inputs), repr(settings))
        if key not in self.known:
            module, self.module = self.module, ""
            self.known[key] = self._node(op, list(inputs), settings).outputs[0]
            self.module = module
        return self.known[key]

    def _vector(self, sizes: Sequence[Size]) -> ir.Value:
        formulas = [*map(formula, sizes)]
        if all(isinstance(x, int) for x in formulas):
            return self._once("Constant", value_ints=ir.AttrInt64s("value_ints", formulas))
        parts = [fold(x, self._leaf, self._join) for x in formulas]
        return parts[0] if len(parts) == 1 else self._once("Concat", *parts, axis=0)

    def _scalar(self, size: Size) -> ir.Value:
        if isinstance(known := formula(size), int):
            return self._once("Constant", value_int=known)
        return self._once("Squeeze", self._vector([size]))

    def _leaf(self, leaf: Any) -> ir.Value:
        if isinstance(leaf, int):
            return self._vector([leaf])
        axis = self.sizes.symbols.index(leaf)
        return self._once("Shape", self.inputs[IDS], start=axis, end=axis + 1)

    def _join(self, op: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if op == "FloorDiv":
            return self._once("Div", self._once("Sub", a, self._once("Mod", a, b)), b)
        return self._once(op, a, b)
