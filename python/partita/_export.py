"""Writes a module as ONNX that trains in partita as the module does in PyTorch."""

import ast
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from partita import _notes
from partita._check.verdict import check_export
from partita._errors import Error, some_of
from partita._example import ExampleInputs, read_example
from partita._export_checks import check_exportable, check_kept, check_operators
from partita._files import PathLike, refuse_source, staged
from partita._gradients import refuse_hidden_changes, upstream
from partita._state import in_training, random_state_kept
from partita._tensors import first_names, named_tensors, unwrapped
from partita._trace import PREFIX, OutputPicker, first_output, trace
from partita._translate import translate

# Half of protobuf's limit. Larger weights are streamed to a second file, and never copied.
_MAX_INLINE_BYTES = 1 << 30
# The module or the example may have come from such a file.
_OTHER_SUFFIXES = {".bin", ".ckpt", ".gguf", ".json", ".npy", ".npz", ".pt", ".pth", ".safetensors"}


def export(
    module: nn.Module,
    example_inputs: ExampleInputs,
    path: PathLike,
    *,
    output: OutputPicker = first_output,
    check: bool = True,
) -> None:
    """Writes `module` to `path` as ONNX for training, with an open batch, and leaves it unchanged.

    The file keeps every parameter with its name, ties and `requires_grad`, and BatchNorm and
    dropout as they train. Weights of over 1 GiB in all go to `path` + ".data".

    Args:
        module: If it is in eval mode, it is written as it would be after `train()`.
        example_inputs: A tensor, a tuple of the arguments of `forward`, or a dict of them by name.
            Each tensor becomes an input with its argument's name, and has the batch first.
        path: Appears whole or not at all.
        output: Picks the tensor that the loss reads from what `forward` returns. By default it is
            the first.
        check: Whether to run the graph and the module on the example, and compare their outputs
            and gradients. If `partita` is on PATH, it takes a step too.

    Raises:
        Error: If the file would not train as the module does.
    """
    module = unwrapped(module)
    tensors = named_tensors(module)
    check_exportable(module, tensors)
    example = read_example(module, example_inputs)
    _refuse_inputs_as_path(path, [*tensors.values(), *example.leaves])
    # PyTorch traces several times, and attention must give the same strides in each.
    with (
        staged(path) as draft,
        sdpa_kernel(SDPBackend.MATH),
        random_state_kept(),
        in_training(module),
    ):
        traced = trace(module, example, output)
        program = traced.program
        refuse_hidden_changes(program)
        model, origins = translate(program)
        _name_tensors(model.graph, tensors, list(example.inputs))
        _name_scopes(model.graph)
        parameters = dict(module.named_parameters())
        _add_unused(model.graph, parameters, program)
        _notes.list_parameters(
            model.graph,
            trained=[name for name, p in parameters.items() if p.requires_grad],
            frozen=[name for name, p in parameters.items() if not p.requires_grad],
        )
        check_kept(model.graph, parameters, program)
        check_operators(model.graph, origins)
        compared = check_export(traced, model, origins, draft.parent) if check else set()
        if unchecked := sorted(traced.custom_backwards - compared):
            raise Error(
                f"ONNX cannot hold {some_of(unchecked)}, and no check shows that it is the "
                "derivative of its forward; write the autograd.Function with plain operators"
            )
        size = sum(tensors[name].nbytes for name in model.graph.initializers if name in tensors)
        data = f"{draft.name}.data" if size > _MAX_INLINE_BYTES else None
        ir.save(model, draft, format="protobuf", external_data=data)


def _refuse_inputs_as_path(path: PathLike, inputs: list[object]) -> None:
    if Path(path).suffix.lower() in _OTHER_SUFFIXES:
        raise Error(f"{path} is named as weights, data or a config are; end the name in .onnx")
    for file in path, f"{path}.data":
        refuse_source(file, (x.data_ptr() for x in inputs if isinstance(x, Tensor)))


def _name_tensors(graph: ir.Graph, tensors: dict[str, Tensor], inputs: list[str]) -> None:
    """Gives inputs and weights the module's names, and makes each tied tensor one initializer."""
    if clashes := [name for name in inputs if name in tensors]:
        raise Error(
            f"{some_of(clashes)} names both an input and a tensor of the module; rename one"
        )
    firsts = first_names(tensors)
    stored = list(graph.initializers.values())
    graph.initializers.clear()
    reserved = {*tensors, *inputs, "output", *(str(v.name).removeprefix(PREFIX) for v in stored)}
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in reserved:
                value.name = f"{value.name}::value"
    for value in stored:
        name = str(value.name).removeprefix(PREFIX)
        name = firsts.get(name, name)
        if name in graph.initializers:
            value.replace_all_uses_with(graph.initializers[name], replace_graph_outputs=True)
        else:
            value.name = name
            graph.register_initializer(value)
    for value, name in zip(graph.inputs, inputs, strict=True):
        assert value.shape is not None
        value.name, value.shape = name, ir.Shape(["batch", *value.shape[1:]])
    if graph.outputs[0].producer() and "output" not in {*tensors, *inputs}:
        graph.outputs[0].name = "output"


def _add_unused(graph: ir.Graph, parameters: Mapping[str, Tensor], traced: ExportedProgram) -> None:
    """The exporter deletes the parameters that the output does not need, such as another head."""
    targets = traced.graph_signature.inputs_to_parameters
    needed = {targets.get(node.name) for node in upstream([traced.graph.output_node()])}
    for name, parameter in parameters.items():
        if name not in graph.initializers and PREFIX + name not in needed:
            graph.register_initializer(ir.val(name, const_value=TorchTensor(parameter, name)))


def _name_scopes(graph: ir.Graph) -> None:
    """Leaves each node its module's path, and drops the stack traces, which show local paths."""
    for node in graph.all_nodes():
        notes = node.metadata_props
        scopes = ast.literal_eval(notes.get(_notes.SCOPES, "[]"))
        for key in [key for key in notes if key == "namespace" or key.startswith("pkg.")]:
            del notes[key]
        if scopes:
            inner = [scope.removeprefix(PREFIX) for scope in scopes if f"{scope}." != PREFIX]
            notes[_notes.SCOPES] = repr(inner)
