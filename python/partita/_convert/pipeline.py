"""From a folder to its graph."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from partita._convert import model
from partita._convert.check import CHECKED_LENGTH, Findings, Trial, check, find_habits, refuse_ties
from partita._convert.forms import find_forms
from partita._convert.model import Skeleton
from partita._convert.places import longest_with_documents, longest_with_positions
from partita._convert.sizes import LONGEST
from partita._convert.tokens import unmerge_tokens
from partita._convert.tracing import Habits, SequenceNeeded, Trace, describe, trace
from partita._convert.values import TOP_INDICES, reached_by_gradient, upstream
from partita._convert.writer import IS_WIDE, write_graph
from partita._errors import Error
from partita._files import PathLike, staged
from partita._state import random_state_kept

FILE_NAME = "partita.onnx"

_TRACED_LENGTH = 19
# Without `seq`, a graph must serve these lengths, as far as the model has positions.
_USUAL_LENGTHS = range(8, 1025)
# A graph for longer rows only is not run. The check traces the code again, for a short one.
_LONGEST_RUN = 32


@dataclass(frozen=True)
class Conversion:
    path: Path
    family: str
    lengths: range
    notes: dict[str, Any]  # The metadata.


def convert(
    folder: PathLike,
    seq: int | None = None,
    *,
    trust_remote_code: bool = False,
    output: PathLike | None = None,
) -> Path:
    """Writes the graph of a causal language model of transformers, which then trains in partita.

    The graph has no weights, and none are read. It is checked against the model's own code.

    Args:
        folder: Has the model's `config.json`.
        seq: A length of rows that the graph must serve. Only code that loops over the sequence, or
            branches on its length, needs it.
        trust_remote_code: Whether code that comes with the folder may run.
        output: Where the graph goes, whole or not at all. By default `partita.onnx` in the folder.

    Returns:
        The graph's path.

    Raises:
        Error: If the model would not train as it does in transformers.
    """
    return convert_folder(folder, seq, trust_remote_code, output).path


def convert_folder(
    folder: PathLike, seq: int | None, trust_remote_code: bool, output: PathLike | None
) -> Conversion:
    source = Path(folder)
    source = source.parent if source.name == "config.json" and source.is_file() else source
    if not source.is_dir():
        raise Error(f"{folder} is not a folder; name the one that has the model's config.json")
    if seq is not None and (type(seq) is not int or not 1 <= seq <= LONGEST):
        raise Error(f"`seq` is {seq!r}; it must be a whole number from 1 to {LONGEST}")
    path = source / FILE_NAME if output is None else Path(output)
    if path.suffix.lower() != ".onnx":
        raise Error(f"{path} may be another of the model's files; end the name in .onnx")
    if path.parent.is_dir() and not os.access(path.parent, os.W_OK):
        raise Error(f"{path.parent} is read-only; name another place for the graph with -o")
    with staged(path) as draft, random_state_kept():
        try:
            skeleton = model.build(source, trust_remote_code)
            graph, lengths, notes = _checked_graph(skeleton, source, seq)
        except SequenceNeeded as error:
            raise Error(f"{folder}: {error}; say how long the rows are, with --seq N") from error
        except Error as error:
            raise Error(f"{folder} cannot be converted: {error}") from error
        except Exception as error:  # A model's code may raise anything.
            raise Error(f"{folder}: transformers cannot run it: {describe(error)}") from error
        metadata = {
            "partita.version": "1",
            "partita.config": skeleton.config_text,
            "partita.model": json.dumps(notes, separators=(",", ":")),
        }
        whole = ir.Model(graph, ir_version=11, producer_name="partita", metadata_props=metadata)
        ir.save(whole, draft, format="protobuf")
    return Conversion(path, skeleton.module.config.model_type, lengths, notes)


def _checked_graph(
    skeleton: Skeleton, folder: Path, seq: int | None
) -> tuple[ir.Graph, range, dict[str, Any]]:
    trial = Trial(skeleton, seed=0)
    habits = find_habits(trial)
    traced, lengths = _trace_for(skeleton, habits, seq)
    graph = _graph_of(traced)
    if lengths[0] <= _LONGEST_RUN:
        findings = check(trial, graph, traced.recording.layouts, lengths)
        if _drops_tokens(traced, _checked_length(lengths)):
            refuse_ties(trial, _checked_length(lengths))
        documents = _documents(skeleton, traced, lengths, findings)
    else:
        short, short_lengths = _trace_for(skeleton, habits, CHECKED_LENGTH)
        findings = check(trial, _graph_of(short), short.recording.layouts, short_lengths)
        documents = {"documents": "at this length, no check shows that its code keeps them apart"}
    notes = {
        "parameters": _parameters(skeleton, folder, traced, graph),
        "prefix": f"{skeleton.module.base_model_prefix}.".removeprefix("."),
        "sequences": [lengths[0], lengths[-1]],
        "causal": findings.is_causal,
        **documents,
        "balance_loss": skeleton.balance_loss,
        "float32": [node.name for node in graph if node.meta.get(IS_WIDE)],
        "code": skeleton.code,
        "warnings": list(dict.fromkeys(traced.recording.warnings)),
    }
    return graph, lengths, notes


def _trace_for(skeleton: Skeleton, habits: Habits, seq: int | None) -> tuple[Trace, range]:
    """Also gives the lengths that the trace serves."""
    positions = getattr(skeleton.text_config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 1 else LONGEST
    length = seq or min(_TRACED_LENGTH, positions)
    traced = trace(skeleton, habits, length, must_be_open=seq is None)
    least, most = traced.lengths[0], traced.lengths[-1]
    ends_early = seq is None and most < min(_USUAL_LENGTHS[-1], positions)
    if (ends_early and _runs_at(skeleton, habits, most + 1)) or least > (seq or _USUAL_LENGTHS[0]):
        raise SequenceNeeded("what its code computes depends on the length of the sequence")
    most = longest_with_positions(traced, _plain_token(skeleton), least)
    if most < (seq or least):
        raise Error(f"it has positions for {most or 'fewer'} tokens, and not for {length}")
    return traced, range(least, most + 1)


def _runs_at(skeleton: Skeleton, habits: Habits, length: int) -> bool:
    try:
        trace(skeleton, habits, length, must_be_open=False)
    except Error:
        return False
    return True


def _checked_length(lengths: range) -> int:
    return min(max(CHECKED_LENGTH, lengths[0]), lengths[-1])


def _drops_tokens(traced: Trace, length: int) -> bool:
    """Whether the code keeps only the best of a row's tokens somewhere, at this length."""
    sizes = traced.recording.sizes
    for value in upstream([traced.logits]):
        if value.op == TOP_INDICES:
            offered, kept = (x.shape[value.attributes["axis"]] for x in (*value.operands, value))
            if sizes.counts_tokens(offered) and sizes.at(kept, length) < sizes.at(offered, length):
                return True
    return False


def _plain_token(skeleton: Skeleton) -> int:
    return 1 if getattr(skeleton.text_config, "pad_token_id", None) == 0 else 0


def _graph_of(traced: Trace) -> ir.Graph:
    sizes = traced.recording.sizes
    graph = write_graph([unmerge_tokens(traced.logits, sizes)], sizes)
    logits, rows = graph.outputs[0], graph.inputs[0].shape
    assert rows is not None
    logits.name, logits.dtype = "logits", ir.DataType.FLOAT
    logits.shape = ir.Shape([*rows, traced.logits.shape[-1]])
    return graph


def _documents(
    skeleton: Skeleton, traced: Trace, lengths: range, findings: Findings
) -> dict[str, Any]:
    if not findings.keeps_documents_apart:
        return {"documents": "its code gives a document other logits in a packed row than alone"}
    longest = longest_with_documents(traced, _plain_token(skeleton), _checked_length(lengths))
    if longest == 0:
        return {"documents": "its code counts a token's place from the start of the row"}
    return {"documents": ""} | ({"documents_up_to": longest} if longest < lengths[-1] else {})


def _parameters(skeleton: Skeleton, folder: Path, traced: Trace, graph: ir.Graph) -> dict[str, Any]:
    names = [str(value.name) for value in graph.inputs if value.name in skeleton.stored]
    layouts = traced.recording.layouts
    forms = find_forms(skeleton, folder, names, layouts)
    wide = getattr(skeleton.module, "_keep_in_fp32_modules_strict", None) or ()
    trained = {x.attributes.get("name") for x in reached_by_gradient(traced.logits)}
    parameters = {}
    for name in names:
        start = skeleton.starts[name]
        if start is not None and "values" in start and name in layouts:
            start = {"values": layouts[name](skeleton.stored[name]).flatten().tolist()}
        notes = {
            "trained": None if name in trained else False,
            "float32": any(re.search(x.replace("*", ".*"), name) for x in wide) or None,
            "start": start,
            "tied": skeleton.tied[name] or None,
            "forms": None if forms[name] == [{"name": name}] else forms[name],
        }
        parameters[name] = {key: note for key, note in notes.items() if note is not None}
    return parameters
