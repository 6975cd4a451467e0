"""Losses."""

import math
from typing import Any

import torch
from torch import Tensor

from partita._mends.registry import aten, mends, zero_with_slope

_NONE, _MEAN = 0, 1  # ATen's codes of reductions; the third is the sum.
_IGNORED = -100
# PyTorch's bounds in binary cross-entropy: of a logarithm, and of the gradient's divisor.
_LEAST_LOG, _LEAST_DIVISOR = -100, 1e-12


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _is_taken_for_mean(x: Tensor, reduction: int) -> bool:
    """The exporter takes a matrix's losses for one number, and drops a later sum or mean."""
    return reduction == _NONE and x.dim() == 2


@mends(aten.nll_loss.default)
def _nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = _IGNORED,
) -> Any:
    if not _is_taken_for_mean(x, reduction):
        return NotImplemented
    image = x[..., None, None], target[..., None, None]
    return aten.nll_loss2d_forward(*image, weight, _NONE, ignore_index)[0].view(target.shape)


@mends(aten.cross_entropy_loss.default)
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = _IGNORED,
    label_smoothing: float = 0.0,
) -> Any:
    """ONNX's has no smoothing and no soft targets, and partita takes no label past the classes."""
    axis = min(1, x.dim() - 1)
    classes = x.shape[axis]

    def weighted_logs() -> Tensor:
        logs = x.log_softmax(axis)
        return logs if weight is None else logs * weight.view(-1, *[1] * (x.dim() - axis - 1))

    if target.is_floating_point():
        shares = target * (1 - label_smoothing) + label_smoothing / classes
        return _reduced(-(weighted_logs() * shares).sum(axis), reduction)
    is_refused = ignore_index != _IGNORED and not 0 <= ignore_index < classes
    if axis == 1 and not (is_refused or label_smoothing or _is_taken_for_mean(x, reduction)):
        return NotImplemented

    counts, labels = target != ignore_index, target.long()
    if is_refused:
        labels, ignore_index = labels.where(counts, _IGNORED), _IGNORED
    batch = (x, labels) if axis == 1 else (x[None], labels[None])
    if _is_taken_for_mean(batch[0], _NONE):
        batch = batch[0].unsqueeze(-1), batch[1].unsqueeze(-1)
    losses = aten.cross_entropy_loss.default(*batch, weight, _NONE, ignore_index).view(target.shape)
    if is_refused:
        # partita no longer sees these labels as it reads them, so a bad one must end the run here.
        losses = losses.masked_fill(counts & ((labels < 0) | (labels >= classes)), math.nan)
    if label_smoothing:
        even = torch.where(counts, -weighted_logs().mean(axis), 0)
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    if weight is None:
        return losses.sum() / counts.to(losses.dtype).sum()
    return losses.sum() / torch.where(counts, weight[labels.where(counts, 0)], 0).sum()


@mends(aten.binary_cross_entropy.default)
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """The derivative of its formula is 0 / 0 where a sigmoid has reached 0 or 1."""
    chance = x.detach()
    log_yes, log_no = chance.log(), (-chance).log1p()
    losses = (target - 1) * log_no.clamp_min(_LEAST_LOG) - target * log_yes.clamp_min(_LEAST_LOG)
    # In logarithms, which partita keeps in float32 under any precision.
    inverse = (-(log_yes + log_no).clamp_min(math.log(_LEAST_DIVISOR))).exp()
    losses = losses + zero_with_slope(x, (chance - target) * inverse)
    return _reduced(losses if weight is None else losses * weight, reduction)
