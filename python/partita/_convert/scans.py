"""partita's operators for recurrent layers, as ops_info/ops/scans.h describes them."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from partita._convert.operators import Operator


def _follows(document_starts: Tensor) -> Tensor:
    """bool [batch, sequence]: the token does not start a document."""
    return document_starts < torch.arange(document_starts.shape[1])


def _linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    *,
    delta: int,
    document_starts: Tensor,
) -> Tensor:
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    decays = log_decays.exp() * _follows(document_starts)[..., None, None]
    state, results = value.new_zeros(*key[:, 0].shape, value.shape[3]), []
    for t in range(value.shape[1]):
        state = state * decays[:, t, :, :, None]
        known = (key[:, t, :, None] @ state)[:, :, 0] if delta else 0
        written = rates[:, t, :, None] * (value[:, t] - known)
        state = state + key[:, t, :, :, None] * written[:, :, None]
        results.append((query[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(results, 1)


def _selective_scan(
    x: Tensor,
    steps: Tensor,
    exponents: Tensor,
    writes: Tensor,
    reads: Tensor,
    *,
    document_starts: Tensor,
) -> Tensor:
    follows = _follows(document_starts)
    state, results = x.new_zeros(x.shape[0], *exponents.shape), []
    for t in range(x.shape[1]):
        decays = (steps[:, t, :, None] * exponents).exp() * follows[:, t, None, None]
        state = state * decays + x[:, t, :, None] * writes[:, t, None]
        results.append((state * reads[:, t, None]).sum(-1))
    return torch.stack(results, 1)


def _causal_conv(x: Tensor, weight: Tensor, *, dilation: int, document_starts: Tensor) -> Tensor:
    result = torch.zeros_like(x)
    for lag, tap in enumerate(reversed(weight.unbind(1))):
        is_seen = torch.arange(x.shape[1]) - lag * dilation >= document_starts
        result = result + x.roll(lag * dilation, 1) * tap * is_seen[..., None]
    return result


# Otherwise a check of the gradients would keep the state of every layer at every token.
recomputed = partial(checkpoint, use_reentrant=False)

LINEAR_ATTENTION = Operator(
    "LinearAttention",
    partial(recomputed, _linear_attention),
    lambda query, key, value, *_, **settings: value.shape,
    gets_documents=True,
)
SELECTIVE_SCAN = Operator(
    "SelectiveScan",
    partial(recomputed, _selective_scan),
    lambda x, *_: x.shape,
    gets_documents=True,
)
CAUSAL_CONV = Operator(
    "CausalConv", _causal_conv, lambda x, *_, **settings: x.shape, gets_documents=True
)
