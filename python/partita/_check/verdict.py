"""Accepts an export, or refuses it and names the first operator that differs."""

import math
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch
from torch import Tensor

from partita import _batch
from partita._check import compare
from partita._check.blame import blame
from partita._check.compare import LOSS, OUTPUT, Truth
from partita._check.run_graph import NodeFailure, run_graph
from partita._check.run_module import backward, borrowed, forward
from partita._check.run_partita import Failure, take_step
from partita._check.trial import Trial, plan_trial
from partita._errors import Error, some_of
from partita._origins import Origins, describe_node
from partita._program import find_program
from partita._trace import Trace

# partita holds all the weights again, in float32, and reads them from a copy on disk.
_MOST_WEIGHTS_IN_PARTITA = 1 << 28
_BAD_INPUT = 2  # Its exit status.
# Another batch has no measure of its rounding, so only a plain difference counts.
_PLAIN_DIFFERENCE = 100


def check_export(trace: Trace, model: ir.Model, origins: Origins, scratch: Path) -> set[str]:
    """Gives the hand-written backward passes that were part of the comparison."""
    trial = plan_trial(trace, model.graph)
    try:
        truth = Truth(trial)
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        raise Error(
            f"the module fails on the example ({error}); give rows of real data, on which the "
            "export can be checked"
        ) from error
    try:
        if difference := truth.difference(_run(trial, model.graph, truth.seed)):
            raise Error(
                f"the graph is not the module: on the example, {difference}. "
                f"{_cause(truth, model.graph, origins)}"
            )
        _check_other_calls(trial, model.graph)
    except NodeFailure as failure:
        raise Error(
            f"the exporter wrote {describe_node(failure.node, origins)} with a "
            f"{failure.node.op_type} that cannot run ({failure.__cause__}); compute that with "
            "other operators"
        ) from failure
    program = find_program()
    weights = sum(parameter.numel() for parameter in trace.module.parameters())
    if program and weights <= _MOST_WEIGHTS_IN_PARTITA and _can_step(truth):
        with TemporaryDirectory(dir=scratch) as folder:
            _check_in_partita(program, truth, model, origins, Path(folder))
    return truth.custom_backwards


def _run(trial: Trial, graph: ir.Graph, seed: Tensor | None) -> compare.Results:
    leaves = trial.leaves()
    with torch.enable_grad():
        (output,) = run_graph(graph, trial.inputs | leaves)
    fits = seed is not None and output.shape == seed.shape
    return {OUTPUT: output.detach(), **(backward([output], [seed], leaves) if fits else {})}


def _cause(truth: Truth, graph: ir.Graph, origins: Origins) -> str:
    if place := blame(truth.trial, graph, origins, truth.seed):
        return f"The first that differs is {place}; compute that with other operators"
    if truth.custom_backwards:
        return (
            f"ONNX cannot hold {some_of(sorted(truth.custom_backwards))}; write the "
            "autograd.Function with plain operators and detach(), as in x + (y - x).detach()"
        )
    return (
        "Each operator agrees, so the module does what a trace cannot see; take out any hook on "
        "gradients, any draw from Python or NumPy, and any branch on whether it is being exported"
    )


def _check_other_calls(trial: Trial, graph: ir.Graph) -> None:
    """A trace shows neither what a second call computes, nor what one row does."""
    tolerance = compare.tolerances_of(trial).value

    def differ(got: Tensor, want: Tensor, share: float) -> bool:
        distance = compare.value_distance(got.detach().flatten(), want.detach().flatten(), trial)
        return distance > share * compare.size(want, trial)

    with borrowed(trial, trial.watched):
        try:
            rows, first = 1, forward(trial, 1)
        except (AssertionError, IndexError, RuntimeError, ValueError):  # As under BatchNorm.
            rows, first = trial.rows, forward(trial, trial.rows)
        if differ(forward(trial, rows), first, tolerance):
            raise Error(
                "the module gives another output each time that it runs, and a graph would keep "
                "one; take out any count of its calls, and any draw from Python or NumPy"
            )
    if rows > 1:
        return
    inputs = {name: x[:1] for name, x in trial.inputs.items()}
    try:
        (got,) = run_graph(graph, inputs | trial.watched)
    except NodeFailure:
        got = None
    if got is None or differ(got, first, _PLAIN_DIFFERENCE * tolerance):
        raise _batch.branch_error(trial.rows, 1)


def _can_step(truth: Truth) -> bool:
    """partita stops if nothing trains, or at a gradient that is not finite."""
    gradients = [truth.results[name] for name in truth.trial.watched if name in truth.results]
    return any(map(torch.any, gradients)) and all(x.isfinite().all() for x in gradients)


def _check_in_partita(
    program: str, truth: Truth, model: ir.Model, origins: Origins, folder: Path
) -> None:
    seeds = {model.graph.outputs[0]: truth.seed}
    try:
        difference = truth.difference(take_step(program, model, truth.trial, seeds, folder))
    except Failure as failure:
        if failure.status == _BAD_INPUT:
            raise Error(f"partita cannot train the module on the example: {failure}") from None
        if "not finite" not in str(failure):
            raise Error(
                f"{program} ended with status {failure.status} as it checked the export: "
                f"{failure}; mend it, or take it off PATH"
            ) from None
        difference = "the loss or a gradient is not finite, where the module's is"
    if difference:
        node = _first_in_partita(program, truth.trial, model, origins, folder)
        remedy = "compute that with other operators"
        if node.op_type in ("MatMul", "Einsum"):
            remedy += (
                ". If it is attention in which a finite mask hides every key from a query, use "
                "scaled_dot_product_attention with a mask of booleans, or pad on the right"
            )
        raise Error(
            f"partita would not train the graph as PyTorch does the module: on the example, "
            f"{difference}. The first that differs is {describe_node(node, origins)}; {remedy}"
        )


def _first_in_partita(
    program: str, trial: Trial, model: ir.Model, origins: Origins, folder: Path
) -> ir.Node:
    """Bisects for the shortest part of the graph on which partita and PyTorch differ."""
    nodes = list(model.graph)
    places = {node: place for place, node in enumerate(nodes)}
    changes = enumerate(pairwise(origins.get(node) for node in nodes))
    ends = [place for place, (call, following) in changes if call is not following]

    def differs(end: int) -> bool:
        live = [
            value
            for node in nodes[: end + 1]
            for value in node.outputs
            if any(places.get(reader, math.inf) > end for reader in value.consumers())
        ]
        leaves = trial.leaves()
        with torch.enable_grad():
            results = run_graph(model.graph, trial.inputs | leaves, live)
        roots = {
            value: x
            for value, x in zip(live, results, strict=False)
            if isinstance(x, Tensor) and x.requires_grad
        }
        if not roots:
            return False
        seeds = {value: trial.seed_for(x.detach()) for value, x in roots.items()}
        pairs = list(roots.values()), list(seeds.values())
        loss, loss_size = compare.loss_of(*pairs)
        want = {LOSS: loss, **backward(*pairs, leaves)}
        try:
            got = take_step(program, model, trial, seeds, folder)
        except Failure:
            return all(x.isfinite().all() for x in want.values())
        return bool(compare.excesses(got, want, compare.sizes_of(want, loss_size, trial), trial))

    return nodes[[*ends, -1][bisect_left(ends, True, key=differs)]]
