"""Runs PyTorch's ONNX exporter on a trace."""

import logging
import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from partita import _origins, _training_ops
from partita._errors import Error, some_of
from partita._gradients import detach_results_of_no_grad
from partita._mends import with_mends
from partita._trace import PREFIX


def translate(program: ExportedProgram) -> tuple[ir.Model, _origins.Origins]:
    _separate_unread_buffers(program)
    detach_results_of_no_grad(program)
    _keep_softmax_shifts(program)
    _origins.mark(program)
    decompose = program.run_decompositions
    # The exporter takes no decompositions, and a pass of our own would trace the module again.
    mended = mock.patch.object(program, "run_decompositions", lambda t: decompose(with_mends(t)))
    try:
        with _quietly(), mended:
            # The optimiser would merge equal parameters, and store others transposed and renamed.
            translated = torch.onnx.export(
                program,
                optimize=False,
                verbose=False,
                custom_translation_table=_training_ops.translations(),
            )
    except torch.onnx.OnnxExporterError as error:
        raise Error(
            f"PyTorch's exporter cannot write the module: {_first_cause(error)}; compute that "
            "with other operators"
        ) from error
    assert translated is not None and translated.exported_program is not None
    graph = translated.model.graph
    _training_ops.set_training_mode(translated.model)
    _training_ops.drop_idle_stops(graph, set(program.graph_signature.parameters))
    _refuse_lost_updates(graph, translated.exported_program)
    return translated.model, _origins.find(program, translated.exported_program, graph)


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]


def _keep_softmax_shifts(program: ExportedProgram) -> None:
    """In softmax(x - x.max(dim)[0]) ties do not matter, and partita finds attention by `amax`."""
    aten = torch.ops.aten
    for top in program.graph.find_nodes(op="call_function", target=aten.max.dim):
        x, dim, *keepdim = top.args
        for values in list(top.users):
            if values.target is not operator.getitem or values.args[1] != 0 or not any(keepdim):
                continue
            if all(
                shift.target is aten.sub.Tensor
                and shift.args == (x, values)
                and all(n.target is aten.softmax.int and n.args[1] == dim for n in shift.users)
                for shift in values.users
            ):
                values.target, values.args = aten.amax.default, (x, [dim], True)
    program.graph_module.recompile()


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


def _refuse_lost_updates(graph: ir.Graph, program: ExportedProgram) -> None:
    norms = (node for node in graph.all_nodes() if node.op_type == "BatchNormalization")
    statistics = {value.name for node in norms for value in node.inputs[3:] if value is not None}
    if lost := [
        name.removeprefix(PREFIX)
        for name in program.graph_signature.buffers_to_mutate.values()
        if name not in statistics and not name.endswith(".num_batches_tracked")
    ]:
        raise Error(
            f"the module updates {some_of(lost)} as it runs, but in partita no buffer changes "
            "except BatchNorm's statistics; take the update out, or call eval() on that part of "
            "a module that is in training mode"
        )
