"""The metadata in an ONNX file that partita reads."""

import ast
import re

import onnx_ir as ir

SCOPES = "pkg.torch.onnx.name_scopes"
STOP_GRADIENT = "partita.stop_gradient"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_FROZEN = "partita.frozen"


def list_parameters(graph: ir.Graph, trained: list[str], frozen: list[str]) -> None:
    graph.metadata_props[_SIGNATURE] = "\n".join(f"PARAMETER target='{name}'" for name in trained)
    graph.metadata_props[_FROZEN] = " ".join(f"'{name}'" for name in frozen)


def listed_parameters(graph: ir.Graph) -> set[str] | None:
    """None for a file of the older exporter, which has no list."""
    signature = graph.metadata_props.get(_SIGNATURE)
    return None if signature is None else set(re.findall("PARAMETER target='(.*?)'", signature))


def folded_from(value: ir.Value) -> set[str]:
    """The values that the exporter's optimiser computed this one from."""
    return set(ast.literal_eval(value.metadata_props.get(_FOLDED_FROM, "[]")))
