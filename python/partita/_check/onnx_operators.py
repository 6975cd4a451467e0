"""The ONNX operators that PyTorch's exporter writes and partita reads, computed by PyTorch.

ONNX's own evaluator has no gradients, and loops over the pixels of a pool in Python. These follow
partita where it departs from ONNX: integers are int64, and 16-bit floats are float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int]


def converted(x: Tensor, to: int) -> Tensor:
    kind = ir.DataType(to)
    if kind.is_floating_point():
        return x.double() if kind == ir.DataType.DOUBLE else x.float()
    return x.bool() if kind == ir.DataType.BOOL else x.long()


def _of_one_kind(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """PyTorch would promote an integer, where ONNX and partita refuse it."""

    def apply(*operands: Tensor) -> Tensor:
        if len({(x.is_floating_point(), x.dtype == torch.bool) for x in operands}) > 1:
            raise TypeError(f"its operands are of {[x.dtype for x in operands]}")
        return reduce(function, operands)

    return apply


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    return a.div(b.where(b != 0, 1), rounding_mode="trunc").where(b != 0, 0)


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    """A row that is all masked is NaN, and passes no gradient, as in partita's attention."""
    hidden = x.amax(axis, True) == -math.inf
    if not hidden.any():
        return x.softmax(axis)
    return x.masked_fill(hidden, 0).softmax(axis).masked_fill(hidden, math.nan)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **settings: Any) -> Tensor:
    a, b = (a.T if settings.get("transA") else a), (b.T if settings.get("transB") else b)
    product: Tensor = a @ b * settings.get("alpha", 1)
    return product if c is None else torch.add(product, c, alpha=settings.get("beta", 1))


def _window(x: Tensor, settings: dict[str, Any]) -> dict[str, Any]:
    rank = x.dim() - 2
    pads = settings.get("pads", [0] * 2 * rank)
    if pads[:rank] != pads[rank:] or settings.get("auto_pad", "NOTSET") != "NOTSET":
        raise ValueError(f"its padding, {pads}, is none that PyTorch has")
    return {"stride": settings.get("strides", 1), "padding": pads[:rank]}


def _conv(name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> Any:
    more = {"dilation": settings.get("dilations", 1), "groups": settings.get("group", 1)}
    if "output_padding" in settings:
        more["output_padding"] = settings["output_padding"]
    convolve = getattr(functional, f"{name}{x.dim() - 2}d")
    return convolve(x, weight, bias, **_window(x, settings), **more)


def _average_pool(x: Tensor, kernel_shape: Ints, ceil_mode: int = 0, **settings: Any) -> Any:
    return getattr(functional, f"avg_pool{x.dim() - 2}d")(
        *(x, kernel_shape),
        **_window(x, settings),
        ceil_mode=bool(ceil_mode),
        count_include_pad=bool(settings.get("count_include_pad")),
    )


def _max_pool(x: Tensor, kernel_shape: Ints, ceil_mode: int = 0, **settings: Any) -> Any:
    y, places = getattr(functional, f"max_pool{x.dim() - 2}d_with_indices")(
        *(x, kernel_shape),
        **_window(x, settings),
        dilation=settings.get("dilations", 1),
        ceil_mode=bool(ceil_mode),
    )
    starts = torch.arange(0, x.numel(), x[0, 0].numel(), device=x.device)
    return y, places + starts.view(*x.shape[:2], *[1] * (x.dim() - 2))


def _resize(
    x: Tensor, roi: None = None, scales: Any = None, sizes: Any = None, **settings: Any
) -> Tensor:
    """One axis at a time, as a product with the weights of its input's positions."""
    for axis, extent in enumerate(x.shape):
        length = int(sizes[axis]) if scales is None else extent * float(scales[axis])
        if length != extent:
            weights = _resize_weights(extent, length, settings).to(x)
            x = (x.movedim(axis, -1) @ weights.T).movedim(-1, axis)
    return x


def _resize_weights(extent: int, length: float, settings: dict[str, Any]) -> Tensor:
    at = torch.arange(int(length), dtype=torch.float64)[:, None]
    at = {
        "asymmetric": at * extent / length,
        "half_pixel": (at + 0.5) * extent / length - 0.5,
        "align_corners": at * (extent - 1) / max(length - 1, 1),
    }[settings["coordinate_transformation_mode"]]
    stretch = max(extent / length, 1) if settings.get("antialias") else 1
    margin = 0 if settings.get("exclude_outside") else math.ceil(2 * stretch)
    taps = torch.arange(-margin, extent + margin)
    far = (taps - at).abs() / stretch
    if settings["mode"] == "nearest":
        weights = (taps == at.floor()).double()
    elif settings["mode"] == "linear":
        weights = (1 - far).relu()
    else:
        a = settings["cubic_coeff_a"]
        outer = a * (far - 1) * (far - 2) ** 2 * (far < 2)
        weights = torch.where(far <= 1, ((a + 2) * far - (a + 3)) * far**2 + 1, outer)
    weights = weights / weights.sum(1, True)
    return weights.new_zeros(len(at), extent).index_add(1, taps.clamp(0, extent - 1), weights)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **settings: Any
) -> Any:
    trains = bool(settings.get("training_mode"))
    statistics = (None, None) if trains else (mean, var)
    y = functional.batch_norm(x, *statistics, scale, bias, trains, eps=settings["epsilon"])
    return y, mean, var


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, **_: Any
) -> Any:
    var, mean = torch.var_mean(x, list(range(x.dim()))[axis:], correction=0, keepdim=True)
    y = functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)
    return y, mean, (var + epsilon).rsqrt()


def _reduction(
    function: Any, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    listed = [] if axes is None else axes.flatten().tolist()
    if not listed and (noop_with_empty_axes or x.dim() == 0):
        return function(x[None], [0])
    return function(x, listed or list(range(x.dim())), keepdim=bool(keepdims)).to(x.dtype)


def _product(x: Tensor, axes: Ints, keepdim: bool = False) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _top_k(x: Tensor, k: Tensor, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    order = x.argsort(dim=axis, descending=bool(largest), stable=True).narrow(axis, 0, int(k))
    return x.gather(axis, order), order


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    extents = enumerate(shape.tolist())
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in extents])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return reduce(torch.unsqueeze, sorted((axes.flatten() % (x.dim() + axes.numel())).tolist()), x)


def _squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    if any(x.shape[axis] != 1 for axis in axes.flatten().tolist()):
        raise ValueError(f"the axes {axes.tolist()} of {list(x.shape)} are not of extent 1")
    return x.squeeze(axes.flatten().tolist())


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    for i, bounds in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = i if axes is None else int(axes[i])
        kept = range(x.shape[axis])[slice(*bounds, 1 if steps is None else int(steps[i]))]
        if kept.step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def _split(x: Tensor, split: Tensor | None = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(split.tolist(), axis)


def _split_to_sequence(x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(split.tolist(), axis))


def _pad(x: Tensor, pads: Tensor, value: Any = None, mode: str = "constant") -> Tensor:
    sides = pads.view(2, -1).T.tolist()
    if mode == "constant":
        flat = [side for pair in reversed(sides) for side in pair]
        return functional.pad(x, flat, value=None if value is None else value.item())
    for axis, (before, after) in enumerate(sides):
        last = x.shape[axis] - 1
        at = torch.arange(-before, last + 1 + after, device=x.device)
        reflected = last - (last - at.abs()).abs()
        sources = {"edge": at.clamp(0, last), "reflect": reflected, "wrap": at % (last + 1)}
        x = x.index_select(axis, sources[mode]) if before or after else x
    return x


def _gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    axis %= x.dim()
    rows = x.index_select(axis, _from_start(index, x.shape[axis]).flatten())
    return rows.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def _from_start(index: Tensor, extent: int) -> Tensor:
    return torch.where(index < 0, index + extent, index)


def _scatter(
    x: Tensor, index: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    index = _from_start(index, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, index, updates)
    kind = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(axis, index, updates, kind)


def _scatter_nd(x: Tensor, index: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return x.index_put(index.unbind(-1), updates, {"none": False, "add": True}[reduction])


def _loss(
    function: Any, x: Tensor, labels: Tensor, weight: Tensor | None = None, **settings: Any
) -> Any:
    return function(x, labels, weight, **settings)


def _trilu(x: Tensor, k: Any = 0, upper: int = 1) -> Tensor:
    return x.triu(int(k)) if upper else x.tril(int(k))


def _constant(**settings: Any) -> Tensor:
    ((name, value),) = settings.items()
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float32 if "float" in name else torch.int64)


def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape.tolist())


_PLAIN = "Abs Ceil Cos Erf Exp Floor IsInf IsNaN Log MatMul Neg Reciprocal Relu Round Sigmoid Sign"

# Each takes a node's inputs, and its attributes by name. A tuple holds several outputs.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in f"{_PLAIN} Sin Sqrt Tan Tanh".split()},
    **{name: getattr(functional, name.lower()) for name in ("HardSwish", "Mish", "Softplus")},
    **{name: _of_one_kind(getattr(torch, name.lower())) for name in ("Add", "Sub", "Mul")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "Div": _of_one_kind(_divide),
    "Max": _of_one_kind(torch.maximum),
    "Min": _of_one_kind(torch.minimum),
    "Equal": _of_one_kind(torch.eq),
    "Greater": _of_one_kind(torch.gt),
    "GreaterOrEqual": _of_one_kind(torch.ge),
    "Less": _of_one_kind(torch.lt),
    "LessOrEqual": _of_one_kind(torch.le),
    "Where": lambda condition, a, b: _of_one_kind(partial(torch.where, condition))(a, b),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Pow": lambda a, b: (a**b).to(a.dtype),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: x.isinf(),
    "Clip": _clip,
    "Cast": lambda x, to, saturate=1: converted(x, to),
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Dropout": lambda x, *_: (x, torch.ones((), dtype=torch.bool).expand(x.shape)),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: functional.elu(x, alpha) * gamma,
    "Gelu": functional.gelu,
    "Swish": lambda x, alpha=1.0: functional.silu(x * alpha) / alpha,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Softmax": _softmax,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Gemm": _gemm,
    "Conv": partial(_conv, "conv"),
    "ConvTranspose": partial(_conv, "conv_transpose"),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon: torch.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "ArgMin": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmin(axis, bool(keepdims)),
    "CumSum": lambda x, axis, exclusive=0, reverse=0: x.cumsum(int(axis)),
    "ReduceL1": partial(_reduction, lambda x, axes, **more: x.abs().sum(axes, **more)),
    "ReduceL2": partial(_reduction, lambda x, axes, **more: x.norm(2, axes, **more)),
    "ReduceLogSumExp": partial(_reduction, torch.logsumexp),
    "ReduceMax": partial(_reduction, torch.amax),
    "ReduceMean": partial(_reduction, torch.mean),
    "ReduceMin": partial(_reduction, torch.amin),
    "ReduceProd": partial(_reduction, _product),
    "ReduceSum": partial(_reduction, torch.sum),
    "TopK": _top_k,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "DepthToSpace": lambda x, blocksize, mode: functional.pixel_shuffle(x, blocksize),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Identity": lambda x: x,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]),
    "Unsqueeze": _unsqueeze,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: x.gather(axis, _from_start(index, x.shape[axis])),
    "GatherND": lambda x, index, batch_dims=0: x[index.unbind(-1)],
    "NonZero": lambda x: x.nonzero().T,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Trilu": _trilu,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "EyeLike": lambda x, k=0: torch.ones_like(x).triu(k).tril(k),
    "Range": lambda *ends: torch.arange(*(x.item() for x in ends), dtype=ends[0].dtype),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "NegativeLogLikelihoodLoss": partial(_loss, functional.nll_loss),
    "SoftmaxCrossEntropyLoss": partial(_loss, functional.cross_entropy),
    "ConcatFromSequence": lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(
        parts, axis
    ),
    "SequenceAt": lambda parts, position: parts[int(position)],
    "SequenceConstruct": lambda *parts: list(parts),
    "SequenceEmpty": lambda dtype=None: [],
    "SequenceInsert": lambda parts, part: [*parts, part],
    "SplitToSequence": _split_to_sequence,
}
