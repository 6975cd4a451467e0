"""What must hold of a module before its export, and of the graph after it."""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from partita._check.run_graph import unknown_nodes
from partita._errors import Error, some_of
from partita._gradients import upstream
from partita._notes import STOP_GRADIENT
from partita._origins import Origins, describe_node
from partita._training_ops import operands_read


def check_exportable(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    if quoted := [name for name in tensors if "'" in name]:
        raise Error(f"partita cannot read the quote in the names {some_of(quoted)}; rename them")
    owners: dict[tuple[torch.device, int], str] = {}
    for name, parameter in module.named_parameters():
        owner = owners.setdefault((parameter.device, parameter.data_ptr()), name)
        trains = parameter.requires_grad or tensors[owner].requires_grad
        if owner != name and trains and parameter.numel() > 0:
            raise Error(
                f"'{owner}' and '{name}' share memory but are two parameters, which would train "
                "apart; tie them by using one, as in b.weight = a.weight"
            )
    for name, part in module.named_modules():
        trains = part.training or not module.training
        is_batch_norm = isinstance(part, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and trains and part.track_running_stats and part.momentum is None:
            raise Error(f"the BatchNorm '{name}' has momentum=None; give it one, such as 0.1")
        is_instance_norm = isinstance(part, nn.modules.instancenorm._InstanceNorm)
        if is_instance_norm and trains and part.track_running_stats:
            raise Error(
                f"partita would not update the statistics of the InstanceNorm '{name}'; "
                "set track_running_stats=False"
            )
        is_table = isinstance(part, nn.Embedding | nn.EmbeddingBag)
        if is_table and (part.max_norm or part.scale_grad_by_freq):
            raise Error(
                f"ONNX cannot say max_norm or scale_grad_by_freq, which the Embedding '{name}' "
                "has; turn that off"
            )


def check_kept(graph: ir.Graph, parameters: Mapping[str, Tensor], traced: ExportedProgram) -> None:
    """The exporter changes with each release of PyTorch, so its result is not taken on trust."""
    if lost := [name for name, p in parameters.items() if not _holds(graph, name, p)]:
        raise _exporter_error(f"the parameters {some_of(lost)}")
    nodes = list(graph.all_nodes())
    # What no output needs may be gone from the graph, so only live calls count.
    live = upstream([traced.graph.output_node()])
    aten = torch.ops.aten

    wanted = sum(call.target is aten.batch_norm.default and bool(call.args[5]) for call in live)
    norms = (node for node in nodes if node.op_type == "BatchNormalization")
    if sum(node.attributes.get_int("training_mode", 0) for node in norms) < wanted:
        raise _exporter_error("BatchNorm's training mode")

    dropouts = (aten.dropout.default, aten.dropout_.default, aten.feature_dropout.default)
    wanted = sum(call.target in dropouts and all(call.args[1:]) for call in live)
    if sum(node.op_type == "Dropout" for node in nodes) < wanted:
        raise _exporter_error("dropout")

    stops = [call for call in live if call.target is aten.detach.default]
    targets = traced.graph_signature.inputs_to_parameters
    matter = any(call.name in targets for call in upstream(stops))
    if matter and not any(STOP_GRADIENT in node.metadata_props for node in nodes):
        raise _exporter_error("detach() and no_grad()")


def check_operators(graph: ir.Graph, origins: Origins) -> None:
    """partita needs to know each operator, and every shape and branch before it sees the data."""
    if unknown := unknown_nodes(graph):
        raise Error(
            f"partita has no operator {unknown[0].op_type}, which "
            f"{describe_node(unknown[0], origins)} needs; compute that with other operators"
        )
    of_data = set(graph.inputs)
    for node in graph:
        if node.op_type in ("If", "NonZero") and node.inputs[0] in of_data:
            raise Error(
                f"{describe_node(node, origins)} has a shape or a branch that depends on the data; "
                "use torch.where, as in torch.where(mask, x, 0).sum() / mask.sum() for "
                "x[mask].mean()"
            )
        if of_data.intersection(operands_read(node)):
            of_data.update(node.outputs)


def _holds(graph: ir.Graph, name: str, parameter: Tensor) -> bool:
    value = graph.initializers.get(name)
    held = getattr(value and value.const_value, "raw", None)
    return isinstance(held, Tensor) and held.is_set_to(parameter)


def _exporter_error(what: str) -> Error:
    return Error(
        f"the exporter of PyTorch {torch.__version__} did not keep {what}; "
        "use PyTorch 2.14, which this package is tested with"
    )
