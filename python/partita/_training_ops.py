"""Writes operators as they train, where PyTorch's exporter writes them as they infer."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from partita._notes import STOP_GRADIENT

# Its annotations describe compiled scripts, not calls that are traced.
op: Any = opset18

# The exporter's clean-up deletes `training_mode`, so a mark stands in for it until the end.
_TRAINS = "partita.trains"


def translations() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten._native_batch_norm_legit_functional.default: _batch_norm,
        aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
        aten.bernoulli.p: _bernoulli,
        aten.detach.default: _stop_gradient,
        aten.embedding.default: _embedding,
        aten.scaled_dot_product_attention.default: _attention,
    }


def set_training_mode(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.metadata_props.pop(_TRAINS, None):
            node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
            node.resize_outputs(3)
            for value, kind in zip(node.outputs[1:], ("mean", "var"), strict=True):
                value.name = f"{node.outputs[0].name}_running_{kind}"


def drop_idle_stops(graph: ir.Graph, parameters: set[str]) -> None:
    """A stop with no parameter behind it would only hide masks and tables from partita's passes."""
    behind = {value for name, value in graph.initializers.items() if name in parameters}
    for node in graph:
        if node.op_type in ("If", "Loop") or behind.intersection(operands_read(node)):
            behind.update(node.outputs)
        else:
            node.metadata_props.pop(STOP_GRADIENT, None)


def operands_read(node: ir.Node) -> list[ir.Value | None]:
    """Those whose values matter, and not only their shapes or types."""
    return list(node.inputs[: {"Shape": 0, "Size": 0, "CastLike": 1}.get(node.op_type)])


def _stop_gradient(x: Any) -> Any:
    y = op.Identity(x)
    y.producer().metadata_props[STOP_GRADIENT] = "1"
    return y


def _embedding(
    weight: Any,
    indices: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    rows = op.Gather(weight, indices)
    if padding_idx < 0:
        return rows
    is_padding = op.Equal(indices, op.CastLike(op.Constant(value_int=padding_idx), indices))
    return op.Where(op.Unsqueeze(is_padding, [-1]), _stop_gradient(rows), rows)


def _per_channel(x: Any, value: float) -> Any:
    return op.Expand(op.CastLike(op.Constant(value_float=value), x), op.Shape(x, start=1, end=2))


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    y, _, _ = op.BatchNormalization(
        x,
        _per_channel(x, 1.0) if weight is None else weight,
        _per_channel(x, 0.0) if bias is None else bias,
        mean,
        var,
        epsilon=eps,
        momentum=1.0 - momentum,
        training_mode=1,
    )
    if training:
        y.producer().metadata_props[_TRAINS] = "yes"
    # partita updates the stored statistics, so a layer that runs twice must read those again.
    # The two results before them serve only PyTorch's own backward pass.
    return y, *(op.Identity(statistic) for statistic in (mean, var, mean, var))


def _batch_norm_without_statistics(
    x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    mean, var = _per_channel(x, 0.0), _per_channel(x, 1.0)
    return _batch_norm(x, weight, bias, mean, var, training, momentum, eps)[:3]


def _bernoulli(x: Any, p: float = 0.5, generator: None = None) -> Any:
    """The mask of Dropout2d or of stochastic depth. With dropout off it is its mean, `p`."""
    means = op.Expand(op.Constant(value_float=p), op.Shape(x))
    mask, _ = op.Dropout(means, op.Constant(value_float=1.0 - p), True)
    return op.CastLike(mask, x)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter's has its dropout off, and gives a query that sees no key the mean or NaN."""

    def number(x: Any) -> Any:
        return op.CastLike(op.Constant(value_float=x) if isinstance(x, float) else x, query)

    rank = len(key.shape)
    if enable_gqa:
        key, value = (_with_heads(x, query.shape[-3]) for x in (key, value))
    if scale is None:
        width = op.Squeeze(op.Shape(query, start=-1))
        scale = op.Reciprocal(op.Sqrt(op.Cast(width, to=ir.DataType.FLOAT)))
    keys = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    factor = number(float(scale) if isinstance(scale, int) else scale)
    scores = op.MatMul(op.Mul(query, factor), keys)
    if is_causal:
        rows, columns = (op.Range(0, op.Gather(op.Shape(x), -2), 1) for x in (query, key))
        seen = op.LessOrEqual(columns, op.Unsqueeze(rows, [1]))
        scores = op.Add(scores, op.Where(seen, number(0.0), number(-math.inf)))
    if attn_mask is None:
        shares = op.Softmax(scores, axis=-1)
    else:
        if attn_mask.dtype == ir.DataType.BOOL:
            attn_mask = op.Where(attn_mask, number(0.0), number(-math.inf))
        shares = op.Softmax(op.Add(scores, op.CastLike(attn_mask, query)), axis=-1)
        shares = op.Where(op.IsNaN(shares), number(0.0), shares)
    if dropout_p:
        shares, _ = op.Dropout(shares, op.Constant(value_float=float(dropout_p)), True)
    return op.MatMul(shares, value)


def _with_heads(x: Any, heads: int) -> Any:
    """Repeats each head of keys or values for the queries of its group."""
    if x.shape[-3] == heads:
        return x
    repeated = op.Expand(op.Unsqueeze(x, [-3]), [heads // x.shape[-3], 1, 1])
    count = op.Constant(value_ints=[heads])
    shape = op.Concat(op.Shape(x, end=-3), count, op.Shape(x, start=-2), axis=0)
    return op.Reshape(repeated, shape)
