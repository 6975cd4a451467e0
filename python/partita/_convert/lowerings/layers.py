"""Products, convolutions and norms."""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from partita._convert.lowerings.registry import broadcast, lowers, require_equal, shape_of
from partita._convert.recorder import apply
from partita._convert.values import Size


@lowers("matmul mm bmm mv dot")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 1:
        return _matmul(a, b.unsqueeze(-1)).squeeze(-1)
    if a.dim() == 1:
        return _matmul(a.unsqueeze(0), b).squeeze(-2)
    (*left, rows, inner), (*right, other_inner, columns) = shape_of(a), shape_of(b)
    require_equal(inner, other_inner)
    return apply("MatMul", [a, b], [*broadcast(left, right), rows, columns], a.dtype)


@lowers("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(x, weight.t())
    return product if bias is None else product + bias


@lowers("addmm baddbmm")
def _addmm(offset: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = _matmul(a, b) if alpha == 1 else _matmul(a, b) * alpha
    return product if beta == 0 else torch.add(product, offset, alpha=beta)


@lowers("einsum")
def _einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Any:
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        return NotImplemented
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    widths = [x.dim() - len(t) + 3 for t, x in zip(left.split(","), operands, strict=True)]
    terms = [
        t.replace("...", spare[:n][::-1]) for t, n in zip(left.split(","), widths, strict=True)
    ]
    result = result.replace("...", "".join(c for c in spare[::-1] if c in "".join(terms)))
    extents: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        for letter, extent in zip(term, shape_of(x), strict=True):
            (extents[letter],) = broadcast([extent], [extents.get(letter, 1)])
    inputs = [x.expand([extents[c] for c in term]) for term, x in zip(terms, operands, strict=True)]
    shape = [extents[letter] for letter in result]
    return apply("Einsum", inputs, shape, inputs[0].dtype, equation=f"{','.join(terms)}->{result}")


@lowers("conv1d")
def _conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Any = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Any:
    if isinstance(padding, str) or x.dim() != 3:
        return NotImplemented
    (rows, _, length), (channels, _, taps) = shape_of(x), shape_of(weight)
    length = (length + 2 * padding[0] - dilation[0] * (taps - 1) - 1) // stride[0] + 1
    settings = {"strides": list(stride), "pads": [padding[0]] * 2, "dilations": list(dilation)}
    inputs = [x, weight, bias]
    return apply("Conv", inputs, [rows, channels, length], x.dtype, group=groups, **settings)


@lowers("layer_norm")
def _layer_norm(
    x: Tensor,
    normalized: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    inputs = [x, torch.ones(tuple(normalized)) if weight is None else weight, bias]
    settings = {"axis": -len(normalized), "epsilon": float(eps)}
    return apply("LayerNormalization", inputs, shape_of(x), x.dtype, **settings)


@lowers("rms_norm")
def _rms_norm(
    x: Tensor, normalized: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = x.pow(2).mean(tuple(range(-len(normalized), 0)), keepdim=True)
    x = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


@lowers("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape(shape_of(x)[0], groups, -1)
    y = _layer_norm(grouped, shape_of(grouped)[-1:], eps=eps).reshape(shape_of(x))
    by_channel = [-1, *[1] * (x.dim() - 2)]
    y = y if weight is None else y * weight.reshape(by_channel)
    return y if bias is None else y + bias.reshape(by_channel)
