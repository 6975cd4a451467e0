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
    """By pairs of tokens, which for a few tokens take far less memory than states do."""
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    query, key, value, log_decays, rates = (
        x.transpose(1, 2) for x in (query, key, value, log_decays, rates[..., None])
    )
    places = torch.arange(value.shape[2])
    is_earlier = places < places[:, None]
    is_seen = ~is_earlier.T & (places >= document_starts[:, None, :, None])
    # [batch, heads, token, earlier token, decays]
    decays = torch.where(is_earlier[..., None], log_decays[:, :, :, None], 0).cumsum(2).exp()

    def pairs(readers: Tensor) -> Tensor:
        if decays.shape[-1] == 1:
            return readers @ key.mT * decays[..., 0] * is_seen
        return (readers[:, :, :, None] * key[:, :, None] * decays).sum(-1) * is_seen

    written = rates * value
    if delta:
        system = rates * pairs(key)
        written = torch.linalg.solve_triangular(system, written, upper=False, unitriangular=True)
    return (pairs(query) @ written).transpose(1, 2)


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
    _linear_attention,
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
