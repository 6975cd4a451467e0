"""A layer's routed experts as one operator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

from partita._convert.lowerings.elementwise import ELEMENTWISE
from partita._convert.operators import Operator
from partita._convert.recorder import RECORDING, UNROUTED, Layout, Traced, read
from partita._convert.values import INPUT, PARAMETER, STOP, Formula, Value, upstream


def _route(
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Callable[..., Tensor],
) -> Tensor:
    tokens, ids, gates = (y.flatten(0, -2) for y in (x, ids, gates))
    total = torch.zeros_like(tokens)
    for expert in ids[(ids >= 0) & (ids < up.shape[0])].unique().tolist():
        rows, choices = torch.where(ids == expert)
        projections = [
            functional.linear(
                tokens[rows], up[expert][p], None if up_bias is None else up_bias[expert][p]
            )
            for p in range(up.shape[1])
        ]
        bias = None if down_bias is None else down_bias[expert]
        results = functional.linear(activation(*projections), down[expert], bias)
        total = total.index_add(0, rows, results * gates[rows, choices, None])
    return total.view_as(x)


_EXPERTS = Operator("Experts", _route, lambda x, *_, **settings: x.shape)


@contextmanager
def experts_operators() -> Iterator[None]:
    with mock.patch.object(ExpertsInterface, "get_interface", lambda *_: _experts):
        yield


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Takes the arguments that transformers' own implementations take."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    biases = [getattr(module, f"{name}_bias"), module.down_proj_bias] if module.has_bias else []
    outputs = 2 if module.is_transposed else 1
    activate = module._apply_gate if module.has_gate else module.act_fn
    found = _formula_of(activate, up.shape[outputs], 2 if module.has_gate else 1)
    are_stored = all(read(x).op == PARAMETER for x in (up, down, *biases))
    if found is None or not are_stored or module.has_post_expert_norm:
        weights = [x if module.is_transposed else x.mT for x in (up, down)]
        return _all_experts(
            module, hidden_states, top_k_index, top_k_weights, activate, weights, biases
        )
    activation, interleaves = found

    def outputs_first(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if module.is_transposed else x

    def by_projection(x: Tensor) -> Tensor:
        count = len(activation.inputs)
        if interleaves:
            return x.unflatten(1, (-1, count)).transpose(1, 2)
        return x.unflatten(1, (count, -1))

    operands = [_laid_out(up, lambda x: by_projection(outputs_first(x)))]
    operands += [_laid_out(down, outputs_first)]
    operands += [_laid_out(biases[0], by_projection), biases[1]] if biases else []
    return _EXPERTS(hidden_states, top_k_index, top_k_weights, *operands, activation=activation)


def _laid_out(parameter: Tensor, layout: Layout) -> Tensor:
    RECORDING.get().layouts[read(parameter).attributes["name"]] = layout
    return Traced(replace(read(parameter), shape=read(layout(parameter)).shape))


def _formula_of(activate: Any, width: int, count: int) -> tuple[Formula, bool] | None:
    """Also whether the gate and the other projection take turns, instead of being two halves."""
    joined = Value(INPUT, (), (1, width), torch.float32, "", {"trained": True})
    result = read(activate(Traced(joined)))
    steps = [value for value in upstream([result]) if count == 1 or value is not joined]
    inputs = [value for value in steps if value.op in (INPUT, "Slice")]
    cuts = [(x.attributes.get("start"), x.attributes.get("step")) for x in inputs]
    are_halves = cuts == [(0, 1), (width // 2, 1)]
    interleaves = cuts == [(0, 2), (1, 2)]
    if count == 2 and not (are_halves or interleaves) or len(inputs) != count:
        return None
    if any(x.shape != (1, width // count) or x.inputs not in ((), (joined,)) for x in inputs):
        return None
    for value in steps:
        is_number = value.op == "Constant" and value.shape == ()
        is_plain = value.op in ELEMENTWISE - {"Dropout", STOP} and (
            count == 1 or joined not in value.inputs
        )
        if not (value in inputs or is_number or is_plain):
            return None
    rewritten = {x: Value(INPUT, (), (), torch.float32) for x in inputs}
    for value in steps:
        if value not in rewritten:
            operands = tuple(x and rewritten[x] for x in value.inputs)
            rewritten[value] = replace(value, inputs=operands, shape=(), module="")
    return Formula(tuple(rewritten[x] for x in inputs), rewritten[result]), interleaves


def _all_experts(
    module: Any,
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    activate: Any,
    weights: list[Tensor],
    biases: list[Tensor],
) -> Tensor:
    """For experts that our operator cannot express. Those that were not chosen count as 0."""
    RECORDING.get().warnings.append(UNROUTED)
    tokens, experts = x.shape[0], weights[0].shape[0]
    inner = torch.einsum("td,edf->tef", x, weights[0])
    inner = activate((inner + biases[0] if biases else inner).flatten(0, 1))
    results = torch.einsum("tef,efd->ted", inner.unflatten(0, (tokens, experts)), weights[1])
    results = results + biases[1] if biases else results
    if module.has_post_expert_norm:
        owners = torch.arange(experts).repeat(tokens)
        results = module._apply_post_expert_norm(results.flatten(0, 1), owners).view_as(results)
    shares = (functional.one_hot(ids, experts) * gates.unsqueeze(-1)).sum(1)
    return (results * shares.unsqueeze(-1)).sum(1)
