"""Turns files of conversations or text into packed rows for `partita train`."""

import argparse
import json
from contextlib import suppress
from typing import Any, get_args

from partita._prepare.documents import Overlong
from partita._prepare.pipeline import prepare


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    with suppress(ValueError):
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=".jsonl, .json, .parquet, .csv, .tsv or .txt")
    add("--model", required=True, metavar="MODEL", help="a folder, or OWNER/NAME on the hub")
    add("--seq", required=True, type=int, metavar="N", help="the tokens in a row")
    add("-o", "--output", required=True, metavar="FILE", help="ends in .safetensors")
    add("--eval-share", type=float, default=0, metavar="X", help="holds out this share, as 0.05")
    add("--eval-output", metavar="FILE", help="where that goes; OUTPUT.eval.safetensors by default")
    add(
        "--overlong",
        choices=get_args(Overlong),
        default="refuse",
        help="what to do with conversations that are longer than a row; refuse by default",
    )
    add("--skip-bad", action="store_true", help="leaves out bad lines, and counts them")
    add(
        "--chat-template",
        metavar="FILE|FOLDER|none",
        help="a Jinja file or another model's folder; none joins prompts and completions as given",
    )
    add(
        "--template-option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="sets a variable of the template, such as enable_thinking=false; can be repeated",
    )
    add("--seed", type=int, default=0, metavar="N", help="decides the order, and what is held out")


def run(args: argparse.Namespace) -> None:
    summary = prepare(
        args.files,
        args.model,
        args.seq,
        args.output,
        eval_share=args.eval_share,
        eval_output=args.eval_output,
        overlong=args.overlong,
        skip_bad=args.skip_bad,
        chat_template=args.chat_template,
        template_options=dict(args.template_option),
        seed=args.seed,
    )
    print(summary)
