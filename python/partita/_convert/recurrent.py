"""Puts partita's scans in place of the functions that transformers' recurrent layers call.

Each family's file has its own copy of these functions, under the same names and parameters.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from partita._convert.scans import CAUSAL_CONV, LINEAR_ATTENTION, SELECTIVE_SCAN, recomputed
from partita._errors import Error

_NORM_EPSILON = 1e-6  # The delta rule's functions have it written in.
_CHECKED_CHUNK = 8


def _refuse_states(*asked: Any) -> None:
    if any(x is not None and x is not False for x in asked):
        raise Error("its code carries a recurrent state from one call of a scan to another")


def _causal_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    y = CAUSAL_CONV(hidden_states.transpose(1, 2), weight, dilation=dilation)
    y = y if bias is None else y + bias
    y = y if activation is None else ACT2FN[activation](y)
    return y.transpose(1, 2)


def _of_length(length: float, x: Tensor) -> Tensor:
    """Scales the last axis to that length, as an RMSNorm, which is one kernel."""
    width = x.shape[-1]
    scale = torch.full((width,), length / math.sqrt(width))
    return functional.rms_norm(x, (width,), scale, _NORM_EPSILON / width)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`g` has a decay for each head, or for each channel of its keys."""
    _refuse_states(initial_state, output_final_state)
    scale = query.shape[-1] ** -0.5
    if use_qk_l2norm_in_kernel:
        query, key = _of_length(scale, query), _of_length(1, key)
    else:
        query = query * scale
    log_decays = g if g.dim() == 4 else g[..., None]
    return LINEAR_ATTENTION(query, key, value, log_decays, beta, delta=1), None


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Tensor:
    _refuse_states(initial_states, return_final_states)
    dt = dt if dt_bias is None else dt + dt_bias
    dt = functional.softplus(dt) if dt_softplus else dt
    least, most = dt_limit
    dt = dt if dt_softplus and least <= 0 else dt.clamp(min=least)
    dt = dt if most == math.inf else dt.clamp(max=most)
    y = LINEAR_ATTENTION(C, B, hidden_states, (dt * A)[..., None], dt, delta=0)
    return y if D is None else y + hidden_states * D[..., None]


def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Tensor:
    _refuse_states(return_last_state)
    x, dt, B, C = (each.transpose(1, 2) for each in (hidden_states, dt, B, C))
    dt = dt if delta_bias is None else dt + delta_bias
    dt = functional.softplus(dt) if delta_softplus else dt
    y = SELECTIVE_SCAN(x * dt, dt, A, B, C)
    y = y if D is None else y + x * D
    y = y if z is None else y * functional.silu(z.transpose(1, 2))
    return y.transpose(1, 2)


def _gated_recurrence(
    self: nn.Module,
    hidden_states: Tensor,
    recurrent_gate: Tensor,
    reset: Tensor,
    recurrent_states: Tensor | None,
    acc_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, None]:
    """Griffin's is a selective scan with one state for each channel."""
    _refuse_states(recurrent_states)
    tiny = torch.finfo(torch.float32).tiny
    steps = (recurrent_gate * ~reset).clamp(min=tiny).log()
    ones = torch.ones_like(hidden_states[..., :1])
    exponents = torch.ones(hidden_states.shape[-1], 1)
    return SELECTIVE_SCAN(hidden_states, steps, exponents, ones, ones), None


def _with_own_slope(function: Any, x: Tensor) -> Tensor:
    """For an elementwise autograd.Function whose gradient is not that of its value."""
    fixed = x.detach()
    context = SimpleNamespace(save_for_backward=lambda *_: None, saved_tensors=(fixed,))
    slope: Tensor = function.backward(context, torch.ones_like(fixed))
    return (x - fixed) * slope + function.forward(context, fixed)


# By the name of a function in a model's file, or of a method of one of its modules.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba_selective_scan": _mamba_scan,
    "_rnn_scan": _gated_recurrence,
}


def _unwrapped(function: Any) -> Any:
    """Where the package `kernels` is installed, transformers has made a module of the function."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return inspect.unwrap(function)


# In plain PyTorch these do nothing, but their wrappers warn that training will be slow.
_SHORTCUTS = {"mamba2_split_conv1d_scan_combined", "mamba_inner_fn"}


def _owners(model: nn.Module) -> set[Any]:
    """The classes of the model's modules, and the files that define them."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    return {*classes, *(sys.modules[each.__module__] for each in classes)}


def _replaceable(model: nn.Module) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each owner of such a function, with its name and its version in plain PyTorch.

    One with other parameters is not the function that we know, so its own code is traced.
    """
    for owner in _owners(model):
        for name in _REPLACEMENTS.keys() & vars(owner).keys():
            if not callable(function := _unwrapped(vars(owner)[name])):
                continue
            ours, theirs = (
                inspect.signature(x).parameters for x in (_REPLACEMENTS[name], function)
            )
            if list(ours) == list(theirs):
                yield owner, name, function


def _padded_conv(plain: Callable[..., Tensor], conv: nn.Conv1d, x: Tensor) -> Tensor:
    """Padded in full, a depthwise convolution starts with a causal one. Code cuts off the rest."""
    y, (taps,), (dilation,) = plain(conv, x), conv.kernel_size, conv.dilation
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels and conv.stride == (1,)
    is_padded = conv.padding == ((taps - 1) * dilation,) and conv.padding_mode == "zeros"
    if not (is_depthwise and is_padded and taps > 1 and x.dim() == 3):
        return y
    causal = _causal_conv(x, conv.weight[:, 0], conv.bias, dilation=dilation)
    return torch.cat([causal, y[..., -(taps - 1) * dilation :]], -1)


@contextmanager
def recurrent_operators(model: nn.Module) -> Iterator[None]:
    plain = nn.Conv1d.forward
    with ExitStack() as stack:
        for owner, name, _ in list(_replaceable(model)):
            stack.enter_context(mock.patch.object(owner, name, _REPLACEMENTS[name]))
        for owner in _owners(model):
            if root := vars(owner).get("SqrtBoundDerivative"):  # Griffin bounds a root's gradient.
                stack.enter_context(
                    mock.patch.object(root, "apply", partial(_with_own_slope, root))
                )
        stack.enter_context(
            mock.patch.object(nn.Conv1d, "forward", lambda conv, x: _padded_conv(plain, conv, x))
        )
        yield


@contextmanager
def thrifty_scans(model: nn.Module) -> Iterator[None]:
    """For runs of the model's own code, which would pad a few tokens to a chunk of hundreds."""

    def in_short_chunks(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(function).bind(*args, **kwargs)
        call.arguments["chunk_size"] = _CHECKED_CHUNK
        return recomputed(partial(function, **call.kwargs), *call.args)

    with ExitStack() as stack:
        for owner, name, function in list(_replaceable(model)):
            has_chunks = "chunk_size" in inspect.signature(function).parameters
            plain = partial(in_short_chunks, function) if has_chunks else function
            stack.enter_context(mock.patch.object(owner, name, plain))
        for owner in _owners(model):
            for name in _SHORTCUTS & vars(owner).keys():
                stack.enter_context(mock.patch.object(owner, name, _unwrapped(vars(owner)[name])))
        yield
