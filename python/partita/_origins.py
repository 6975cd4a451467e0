"""Leads from a node of the ONNX graph back to the module's call that it came from."""

import ast
import re
from pathlib import Path

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from partita._notes import SCOPES
from partita._trace import PREFIX

Origins = dict[ir.Node, Node]

_MARK = "partita.origin"
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def mark(program: ExportedProgram) -> None:
    """PyTorch copies a node's `custom` notes to those that it is decomposed into."""
    for call in program.graph.nodes:
        call.meta["custom"] = {**call.meta.get("custom", {}), _MARK: call.name}


def find(program: ExportedProgram, decomposed: ExportedProgram, graph: ir.Graph) -> Origins:
    calls = {call.name: call for call in program.graph.nodes}
    marks = {part.name: part.meta.get("custom", {}).get(_MARK) for part in decomposed.graph.nodes}
    origins = {}
    for node in graph.all_nodes():
        part = ast.literal_eval(node.metadata_props.get(SCOPES, "['']"))[-1]
        if call := calls.get(marks.get(part)):
            origins[node] = call
    return origins


def describe(call: Node) -> str:
    """Such as: aten.log1p in 'layers.0' (model.py, line 12)."""
    text = str(getattr(call.target, "overloadpacket", call.target))
    paths = [path for path, _ in call.meta.get("nn_module_stack", {}).values()]
    if paths and paths[-1].startswith(PREFIX):
        text += f" in '{paths[-1].removeprefix(PREFIX)}'"
    frames = re.findall(r'File "(.*)", line (\d+)', call.meta.get("stack_trace") or "")
    own = [f" ({file}, line {line})" for file, line in frames if not file.startswith(_LIBRARIES)]
    return text + "".join(own[-1:])


def describe_node(node: ir.Node, origins: Origins) -> str:
    return describe(origins[node]) if node in origins else f"the node '{node.name}'"
