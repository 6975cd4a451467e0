"""Writes the graph of a model of transformers that partita does not build itself."""

import argparse
import sys

from partita._errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="has the model's config.json")
    parser.add_argument("--seq", type=int, metavar="N", help="a length that the graph must serve")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let code that comes with the folder run"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="by default FOLDER/partita.onnx")


def run(args: argparse.Namespace) -> None:
    from partita._convert.pipeline import convert_folder  # The other commands need no PyTorch.

    done = convert_folder(args.folder, args.seq, args.trust_remote_code, args.output)
    least, most, notes = done.lengths[0], done.lengths[-1], done.notes
    lengths = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    print(printable(f"Wrote {done.path}: {done.family}, for rows of {lengths} tokens"))
    if notes["documents"]:
        print(f"Packed rows will be refused: {notes['documents']}")
    elif "documents_up_to" in notes:
        print(f"Packed rows of more than {notes['documents_up_to']:,} tokens will be refused")
    for warning in notes["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
