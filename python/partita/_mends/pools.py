"""Pools and other windows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from partita._mends.registry import aten, mends, zero_with_slope


def _average_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """The exporter drops `divisor_override`, and reads one number as if for one axis."""
    pool = getattr(aten, f"avg_pool{rank}d").default
    kernel, steps, pads = (
        list(sizes) * (rank // len(sizes))
        for sizes in (kernel_size, stride or kernel_size, padding)
    )
    if divisor_override is None:
        return pool(x, kernel, steps, pads, ceil_mode, count_include_pad)
    zeros: list[int] = []
    for extent, size, step, pad in zip(x.shape[-rank:], kernel, steps, pads, strict=True):
        short = -(extent + 2 * pad - size) % step
        grows = ceil_mode and pad - size + short < 0  # Unless that window would start in padding.
        zeros = [pad, pad + short if grows else pad, *zeros]
    return pool(functional.pad(x, zeros), kernel, steps) * (math.prod(kernel) / divisor_override)


def _max_pool(rank: int, x: Tensor, *settings: Any) -> Any:
    """The exporter reads one number as if for one axis."""
    sizes = [list(each) * rank if len(each) == 1 else each for each in settings[:4]]
    return getattr(aten, f"max_pool{rank}d").default(x, *sizes, *settings[4:])


def _max_unpool(operator: Any, x: Tensor, places: Tensor, sizes: Sequence[int], *more: Any) -> Any:
    """Where windows overlap, each that names a place takes its gradient, and not the last alone."""
    y = operator(x.detach(), places, sizes, *more)
    zeros = zero_with_slope(x, torch.ones_like(x)).flatten(-len(sizes))
    spread = torch.zeros_like(y).flatten(-len(sizes))
    return y + spread.scatter_add(-1, places.flatten(-len(sizes)), zeros).view(y.shape)


def _windows(x: Tensor, axis: int, count: int) -> list[Tensor]:
    extent = x.shape[axis]
    bounds = [(i * extent // count, -(-(i + 1) * extent // count)) for i in range(count)]
    return [x.narrow(axis, start, end - start) for start, end in bounds]


def _even_kernel(x: Tensor, sizes: Sequence[int]) -> list[int] | None:
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    return None if any(extent % size for extent, size in pairs) else [e // s for e, s in pairs]


@mends(aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    if kernel := _even_kernel(x, sizes):
        return functional.avg_pool3d(x, kernel)
    for axis, count in enumerate(sizes, -len(sizes)):
        x = torch.cat([window.mean(axis, True) for window in _windows(x, axis, count)], axis)
    return x


@mends(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    """From the last axis to the first, so that a window's first maximum wins."""
    if kernel := _even_kernel(x, sizes):
        return getattr(aten, f"max_pool{len(sizes)}d_with_indices")(x, kernel, kernel)
    image = x.shape[-len(sizes) :]
    places = torch.arange(math.prod(image), device=x.device).view(image).expand(x.shape)
    for axis in range(-1, -len(sizes) - 1, -1):
        windows = _windows(x, axis, sizes[axis])
        best = [window.argmax(axis, True) for window in windows]
        x, places = (
            torch.cat([part.gather(axis, at) for part, at in zip(parts, best, strict=True)], axis)
            for parts in (windows, _windows(places, axis, sizes[axis]))
        )
    return x, places


def _interpolate(
    operator: Any, x: Tensor, sizes: Any, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    """ONNX aligns the corners of the scaled size before it is rounded, and PyTorch after."""
    if not align_corners or scales is None:
        return NotImplemented
    sizes = [int(extent * scale) for extent, scale in zip(x.shape[2:], scales, strict=True)]
    return operator(x, sizes, True, None)


@mends(aten.conv3d.default)
def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
) -> Any:
    """The exporter makes up a bias of the wrong shape."""
    if bias is not None:
        return NotImplemented
    zeros = x.new_zeros(weight.shape[0])
    return aten.conv3d.default(x, weight, zeros, stride, padding, dilation, groups)


for _rank in (2, 3):
    mends(getattr(aten, f"avg_pool{_rank}d").default)(partial(_average_pool, _rank))
    mends(getattr(aten, f"max_pool{_rank}d").default)(partial(_max_pool, _rank))
    _unpool = getattr(aten, f"max_unpool{_rank}d").default
    mends(_unpool)(partial(_max_unpool, _unpool))
for _packet in (aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d):
    mends(_packet.vec)(partial(_interpolate, _packet.vec))
