"""What must hold of a module before its export, and of the graph after it."""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from partita._errors import Error, some_of
from partita._gradients import upstream
from partita._notes import STOP_GRADIENT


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
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            trains = part.training or not module.training
            if trains and part.track_running_stats and part.momentum is None:
                raise Error(f"the BatchNorm '{name}' has momentum=None; give it one, such as 0.1")
        if isinstance(part, nn.Embedding) and (part.max_norm or part.scale_grad_by_freq):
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


def _holds(graph: ir.Graph, name: str, parameter: Tensor) -> bool:
    value = graph.initializers.get(name)
    held = getattr(value and value.const_value, "raw", None)
    return isinstance(held, Tensor) and held.is_set_to(parameter)


def _exporter_error(what: str) -> Error:
    return Error(
        f"the exporter of PyTorch {torch.__version__} did not keep {what}; "
        "use PyTorch 2.14, which this package is tested with"
    )
