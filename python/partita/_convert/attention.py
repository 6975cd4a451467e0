"""Masks that know of documents, and attention as one operator."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations import sdpa_attention

from partita._convert.lowerings.registry import lowers
from partita._convert.operators import Operator
from partita._convert.recorder import RECORDING, Reach, document_starts, read
from partita._convert.values import same, uniform

_masks: Any = masking_utils


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    starts: Tensor | None = None,
    *,
    scale: float,
    causal: int = 0,
    window: int = 0,
    cap: float = 0,
    dropout: float = 0,
    document_starts: Tensor | None = None,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    scores = scores if bias is None else scores + bias
    if causal:
        starts = document_starts if starts is None else starts
        assert starts is not None
        scores = scores.masked_fill(~_seen(starts, window), -math.inf)
    # One more key, whose value is 0. It also gives zeros to a query that sees no other.
    unseeing = torch.where(scores.isneginf().all(-1, keepdim=True), 0, -math.inf)
    extra = unseeing if sinks is None else sinks.view(-1, 1, 1).expand_as(unseeing)
    return (torch.cat([scores, extra], -1).softmax(-1)[..., :-1] @ value).transpose(1, 2)


_ATTENTION = Operator(
    "Attention",
    _attend,
    lambda query, key, value, *_, **settings: (*query.transpose(1, 2).shape[:3], value.shape[3]),
    gets_documents=True,
)


def _seen(starts: Tensor, window: int) -> Tensor:
    """bool [batch, 1, queries, keys]."""
    keys = torch.arange(starts.shape[1])
    seen = (keys <= keys[:, None]) & (keys >= starts[:, None, :, None])
    return seen & (keys > keys[:, None] - window) if window else seen


def _starts(chunk: int) -> Tensor:
    """A chunk hides what came before it, as a document does."""
    if not chunk:
        return document_starts()
    places = torch.arange(document_starts().shape[1])
    starts = places - (places - document_starts()) % chunk
    RECORDING.get().knows_documents.add(read(starts))
    return starts


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale: Any,
    dropout: float,
    causal: bool = False,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """Takes [batch, heads, sequence, width], and gives [batch, sequence, heads, width]."""
    reach = None if mask is None else RECORDING.get().masks.get(read(mask))
    if reach is None and mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        bias = mask if bias is None else bias + mask
    if isinstance(scale, Tensor | torch.SymFloat):
        query, scale = query * scale, 1
    return _ATTENTION(
        *(query, key, value, bias, sinks, _starts(reach.chunk) if reach and reach.chunk else None),
        scale=float(query.shape[-1] ** -0.5 if scale is None else scale),
        causal=int(causal or reach is not None),
        window=reach.window if reach else 0,
        cap=float(cap or 0),
        dropout=float(dropout),
    )


@lowers("scaled_dot_product_attention")
def _lower_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.dim() != 4:
        return NotImplemented
    settings: dict[str, Any] = {"scale": scale, "dropout": dropout_p, "causal": is_causal}
    return _attention(query, key, value, attn_mask, **settings).transpose(1, 2)


def _usual_settings(given: dict[str, Any]) -> dict[str, Any]:
    """What the keywords of transformers' attention functions mean."""
    names = {"scale": "scaling", "cap": "softcap", "sinks": "s_aux", "bias": "position_bias"}
    return {ours: given.get(theirs) for ours, theirs in names.items()}


def _around_eager_attention(wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """`wrapper` gets a family's own function, and then its arguments."""
    choose = AttentionInterface.get_interface

    def choose_wrapped(interface: Any, name: str, default: Any) -> Any:
        chosen = choose(interface, name, default)
        return partial(wrapper, chosen) if chosen is default else chosen

    return mock.patch.object(AttentionInterface, "get_interface", choose_wrapped)


@contextmanager
def noting_usual_attention(usual: set[nn.Module]) -> Iterator[None]:
    """Each family writes its own eager function. A real run shows where it equals our operator."""

    def compare(function: Any, module: nn.Module, query: Tensor, *rest: Any, **given: Any) -> Any:
        def agrees(gain: float) -> bool:
            settings = _usual_settings(given)
            settings["scale"] = settings["scale"] or query.shape[-1] ** -0.5
            biases = [x for x in (settings.pop("bias"), mask) if x is not None]
            bias: Any = sum(biases) if biases else None
            try:
                got = _attend(query * gain, key, value, bias, **settings)
            except (RuntimeError, TypeError):  # The operands have other shapes than the usual.
                return False
            with mock.patch.object(nn.functional, "dropout", note_rate):
                want = function(module, query * gain, *rest, **given)[0]
            return got.shape == want.shape and bool((got - want).norm() <= 1e-3 * want.norm())

        def note_rate(x: Tensor, p: float = 0.5, training: bool = True, *_: Any) -> Tensor:
            rates.add(p if training else 0)
            return x

        rates: set[float] = set()

        if len(rest) + ("attention_mask" in given) == 3:
            key, value, mask = (*rest, given.get("attention_mask"))[:3]
            # Only large scores show a cap, and only small ones a sink.
            is_alike = query.dim() == 4 and agrees(1) and agrees(30)
            if is_alike and (rates or {0}) == {given.get("dropout", 0)}:
                usual.add(module)
        return function(module, query, *rest, **given)

    with _around_eager_attention(compare):
        yield


@contextmanager
def attention_operators(usual: set[nn.Module]) -> Iterator[None]:
    def eager(function: Any, module: nn.Module, *operands: Any, **given: Any) -> Any:
        if module not in usual:
            return function(module, *operands, **given)
        query, key, value, mask = (*operands, given.get("attention_mask"))[:4]
        settings = _usual_settings(given) | {"dropout": given.get("dropout", 0)}
        return _attention(query, key, value, mask, **settings), None

    masks = {"sdpa": partial(_mask, False), "eager": partial(_mask, True)}
    with (
        _around_eager_attention(eager),
        mock.patch.dict(AttentionMaskInterface._global_mapping, masks),
        # Our masks and operators keep the documents apart.
        mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None),
        mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True),
    ):
        yield


def _mask(is_additive: bool, **given: Any) -> Any:
    recording = RECORDING.get()
    padding = given.get("attention_mask")
    if padding is not None and uniform(read(padding)) == 1:
        padding = given["attention_mask"] = None
    is_square = same([given["q_length"], given["kv_length"]], [recording.sizes.sequence] * 2)
    reach = _reach_of(given["mask_function"]) if is_square and padding is None else None
    if reach is None:
        settings = {"allow_is_causal_skip": False, "use_vmap": False}
        mask = _masks.sdpa_mask(**given | settings)
        if mask is None:
            return None
        if is_square:
            mask = mask & (document_starts()[:, None, :, None] == document_starts()[:, None, None])
    else:
        mask = _seen(_starts(reach.chunk), reach.window)
        recording.knows_documents.add(read(mask))
    if is_additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    if reach is not None:
        recording.masks[read(mask)] = reach
    return mask


def _reach_of(function: Any) -> Reach | None:
    """Reads how transformers has put a mask together. None if it has other parts than we know."""
    waiting, is_causal = [function], False
    windows: list[int] = []
    chunks: list[int] = []
    while waiting:
        part = waiting.pop()
        code = getattr(part, "__code__", None)
        held = inspect.getclosurevars(part).nonlocals if code else {}
        if part is _masks.causal_mask_function:
            is_causal = True
        elif code is _masks.and_masks().__code__:
            waiting += held["mask_functions"]
        elif code is _masks.sliding_window_overlay(1).__code__:
            windows.append(held["sliding_window"])
        elif code is _masks.chunked_overlay(1, None).__code__:
            if chunks or uniform(read(held["left_padding"])) != 0:
                return None
            chunks.append(held["chunk_size"])
        else:
            return None
    if not is_causal or any(not isinstance(n, int) or n < 1 for n in windows + chunks):
        return None
    return Reach(window=min(windows, default=0), chunk=min(chunks, default=0))
