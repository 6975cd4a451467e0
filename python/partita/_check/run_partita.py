"""Takes one step of SGD in the `partita` program, and reads the gradients off the weights."""

import json
import os
import subprocess
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from safetensors.torch import load_file, save_file
from torch import Tensor

from partita import _notes
from partita._check.compare import LOSS, Results
from partita._check.trial import Trial, widened

# So large that the update, and not the weight, decides the rounding.
_RATE = 2**20
# The step is one process's own, also if this one was started as a rank.
_LAUNCHERS = ("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "SLURM_", "TORCHELASTIC_")
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


class Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def take_step(
    program: str, model: ir.Model, trial: Trial, seeds: dict[ir.Value, Tensor], folder: Path
) -> Results:
    """The loss is the sum of each value times its seed."""
    graph, data = folder / "model.onnx", folder / "data.safetensors"
    weights = folder / "weights.safetensors"
    ir.save(_with_loss(model, trial, seeds), graph, external_data="model.onnx.data")
    save_file({name: widened(x).cpu().contiguous() for name, x in trial.inputs.items()}, data)
    flags = {
        **{"data": data, "save": weights, "batch": trial.rows},
        **{"loss": "model", "steps": 1, "optimizer": "sgd", "lr": _RATE, "dropout": 0},
        **{"device": "cpu", "threads": torch.get_num_threads(), "strategy": "data"},
        **{"microbatches": 1, "labels": "keep"},
    }
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    done = subprocess.run(
        [program, "train", graph, *words, "--no-shuffle", "--save-unsound", "--json"],
        env={
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_LAUNCHERS) and name not in _RANK_VARIABLES
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        last = "".join(done.stderr.strip().splitlines()[-1:]).removeprefix("partita: ")
        raise Failure(done.returncode, last.replace(f"{graph}: ", "").replace(f"{folder}/", ""))
    after = load_file(weights)
    weights.unlink()
    results = {LOSS: torch.tensor(json.loads(done.stdout)["loss"], dtype=torch.float64)}
    for name, before in trial.watched.items():
        if name in after:
            results[name] = (before.cpu().float() - after[name]) / _RATE
    return results


def _with_loss(model: ir.Model, trial: Trial, seeds: dict[ir.Value, Tensor]) -> ir.Model:
    """A copy that trains only what is watched, on the trial's batch."""
    copy = model.clone()
    graph = copy.graph
    twins = {
        value: twin
        for node, other in zip(model.graph, graph, strict=True)
        for value, twin in zip(node.outputs, other.outputs, strict=True)
    }
    for value in graph.inputs:
        value.shape = ir.Shape(trial.inputs[str(value.name)].shape)
    for name, x in trial.watched.items():
        graph.initializers[name].const_value = TorchTensor(x, name)
        graph.initializers[name].dtype = graph.initializers[name].const_value.dtype
    names = [name for name, _ in trial.trace.module.named_parameters()]
    _notes.list_parameters(graph, list(trial.watched), [n for n in names if n not in trial.watched])

    def add(operator: str, *inputs: ir.Value, **settings: int) -> ir.Value:
        name = f"check::{len(graph)}"
        graph.append(ir.node(operator, inputs, settings, outputs=[ir.val(name)], name=name))
        return graph[-1].outputs[0]

    def constant(x: Tensor) -> ir.Value:
        name = f"check::constant{len(graph.initializers)}"
        graph.register_initializer(ir.val(name, const_value=TorchTensor(x.float(), name)))
        return graph.initializers[name]

    zero, terms = constant(torch.zeros(())), []
    for value, seed in seeds.items():
        factor = constant(seed)
        seen = add("Where", add("Equal", factor, zero), zero, twins[value])
        terms.append(add("ReduceSum", add("Mul", seen, factor), keepdims=0))
    graph.outputs[:] = [add("Sum", *terms)]
    graph.outputs[0].dtype, graph.outputs[0].shape = ir.DataType.FLOAT, ir.Shape([])
    return copy
