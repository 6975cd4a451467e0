"""Runs PyTorch's ONNX exporter on a trace."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from partita import _training_ops
from partita._errors import some_of
from partita._gradients import detach_results_of_no_grad
from partita._trace import PREFIX


def translate(program: ExportedProgram) -> ir.Model:
    _separate_unread_buffers(program)
    detach_results_of_no_grad(program)
    with _quietly():
        # The optimiser would merge equal parameters, and store others transposed and renamed.
        translated = torch.onnx.export(
            program,
            optimize=False,
            verbose=False,
            custom_translation_table=_training_ops.translations(),
        )
    assert translated is not None and translated.exported_program is not None
    _training_ops.set_training_mode(translated.model)
    parameters = set(program.graph_signature.parameters)
    _training_ops.drop_idle_stops(translated.model.graph, parameters)
    _warn_of_lost_updates(translated.model.graph, translated.exported_program)
    return translated.model


def _separate_unread_buffers(program: ExportedProgram) -> None:
    """A shared BatchNorm is read by one of its names, and the exporter fails on the others."""
    targets = program.graph_signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="placeholder"):
        if not node.users and targets.get(node.name) in program.state_dict:
            name = targets[node.name]
            program.state_dict[name] = torch.empty_like(program.state_dict[name])


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns that torchvision is absent, and of its own use of deprecated calls."""

    def matters(record: logging.LogRecord) -> bool:
        return "torchvision" not in record.getMessage()

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(matters)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.removeFilter(matters)


def _warn_of_lost_updates(graph: ir.Graph, program: ExportedProgram) -> None:
    norms = (node for node in graph.all_nodes() if node.op_type == "BatchNormalization")
    statistics = {value.name for node in norms for value in node.inputs[3:] if value is not None}
    if lost := [
        name.removeprefix(PREFIX)
        for name in program.graph_signature.buffers_to_mutate.values()
        if name not in statistics and not name.endswith(".num_batches_tracked")
    ]:
        warnings.warn(
            f"the module updates {some_of(lost)} as it runs, but in partita no buffer changes "
            "except BatchNorm's statistics",
            stacklevel=4,
        )
