"""`prepare` from its arguments to its files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, get_args

import numpy as np
from tqdm import tqdm

from partita._errors import Error
from partita._files import PathLike, staged
from partita._hub import fetch, is_hub_name
from partita._prepare.documents import Documents, Overlong
from partita._prepare.encoder import Encoder, NoTemplate, Rendered, Tokens, load_tokenizer
from partita._prepare.formats import Text, example_of
from partita._prepare.records import Record, read_records, require_readable
from partita._prepare.summary import Notices, Summary, counted
from partita._tokens import in_groups

_MOST_SEQ = 1 << 24
_EXAMPLE_STRETCHES = 8
_WEIGHTS = ("*model*.safetensors", "consolidated*.safetensors")


def prepare(
    files: PathLike | Iterable[PathLike],
    model: Any,
    seq: int,
    output: PathLike,
    *,
    eval_share: float = 0,
    eval_output: PathLike | None = None,
    overlong: Overlong = "refuse",
    skip_bad: bool = False,
    chat_template: PathLike | None = None,
    template_options: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Summary:
    """Packs conversations or texts into rows of `input_ids`, `position_ids` and shifted `labels`.

    Args:
        files: JSONL, JSON, Parquet, CSV or text.
        model: A Hugging Face folder, OWNER/NAME on the hub, or a tokenizer of transformers.
        seq: The tokens in a row.
        output: Ends in ".safetensors", and appears whole or not at all.
        eval_share: The share of the documents to hold out.
        eval_output: Where those go. For "train.safetensors", "train.eval.safetensors" by default.
        overlong: What becomes of conversations longer than a row. Plain text is always split.
        skip_bad: Leaves out bad records, and counts them.
        chat_template: A Jinja file or a model's folder, in place of the model's template. With
            "none", prompts and completions are joined as they are.
        template_options: Variables of the template, such as {"enable_thinking": False}.
        seed: Decides the order, and what is held out.

    Returns:
        The counts, the fill and an example, which `print` shows as the command does.
    """
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    targets = [Path(output)]
    beside = targets[0].parent / f"{targets[0].stem}.eval.safetensors"
    if eval_share:
        targets.append(Path(eval_output or beside))
    if is_hub_name(model):
        model = fetch(model)
    folder = Path(model) if isinstance(model, str | os.PathLike) else None
    _require_settings(seq, eval_share, eval_output, overlong)
    _require_paths(paths, targets, folder)
    with ExitStack() as stack:
        drafts = [stack.enter_context(staged(target)) for target in targets]
        reader = _Reader(seq, overlong, skip_bad)
        tokenizer = load_tokenizer(folder) if folder else model
        encoder = Encoder(tokenizer, chat_template, template_options or {}, reader.note)
        # Beside the output, as the system's temporary folder may be in memory.
        spool = stack.enter_context(TemporaryFile(dir=drafts[0].parent))
        documents = Documents(spool, seed, encoder.vocabulary, encoder.padding)
        example = None
        for tokens in reader.documents(paths, encoder):
            documents.add(tokens)
            example = example or tokens
        if example is None:
            causes = "".join(f"; {line}" for line in reader.notices.lines())
            raise Error(f"there is nothing to teach in {', '.join(map(str, paths))}{causes}")
        shares = documents.split(eval_share)
        if not len(shares[0]):
            raise Error(
                f"--eval-share {eval_share} leaves nothing to train on, "
                f"of {counted(len(documents), 'document')}"
            )
        written = [
            documents.write(share, seq, draft, target)
            for share, draft, target in zip(shares, drafts, targets, strict=False)
        ]
    if beside.exists() and beside.resolve() not in map(Path.resolve, targets):
        reader.notices.say(f"{beside} is from an earlier run, so it may not be held out any more")
    held_out = written[1] if eval_share else None
    stretches = _stretches(example, encoder)
    return Summary(written[0], held_out, reader.records, reader.notices.lines(), stretches)


def _require_settings(
    seq: int, eval_share: float, eval_output: PathLike | None, overlong: str
) -> None:
    if not 2 <= seq <= _MOST_SEQ:
        raise Error(f"--seq must be from 2 to {_MOST_SEQ:,}, not {seq}")
    if not 0 <= eval_share < 1:
        raise Error(f"--eval-share must be a share below 1, such as 0.05, not {eval_share}")
    if eval_output and not eval_share:
        raise Error("--eval-output needs --eval-share, which says how much to hold out")
    if overlong not in get_args(Overlong):
        raise Error(f"--overlong must be refuse, cut or drop, not {overlong!r}")


def _require_paths(paths: list[Path], targets: list[Path], model: Path | None) -> None:
    if not paths:
        raise Error("there are no files to read")
    for path in paths:
        require_readable(path)
    if len({target.resolve() for target in targets}) < len(targets):
        raise Error(f"--output and --eval-output are both {targets[0]}; name two files")
    inputs = [*paths, *(file for glob in _WEIGHTS if model for file in model.glob(glob))]
    for target in targets:
        if target.suffix.lower() != ".safetensors":
            raise Error(f"{target} will hold tensors; end the name in .safetensors")
        if target.exists() and any(path.exists() and target.samefile(path) for path in inputs):
            raise Error(f"{target} is an input or the model's weights; name another file")


def _stretches(tokens: Tokens, encoder: Encoder) -> list[tuple[str, bool]]:
    bounds = [0, *(np.flatnonzero(np.diff(tokens.taught)) + 1), len(tokens)]
    stretches = [
        (encoder.decode(tokens.ids[start:end]), bool(tokens.taught[start]))
        for start, end in pairwise(bounds[: _EXAMPLE_STRETCHES + 1])
    ]
    return stretches + [(" ...", False)] * (len(bounds) > _EXAMPLE_STRETCHES + 1)


def _records(paths: list[Path], notices: Notices) -> Iterator[Record]:
    sizes = [path.stat().st_size for path in paths]
    bar = tqdm(
        desc="Reading", total=sum(sizes), unit="B", unit_scale=True, leave=False, disable=None
    )
    with bar:
        for path, size in zip(paths, sizes, strict=True):
            shown, record = 0, None
            for record in read_records(path):
                yield record
                bar.update(int(record.share_read * size) - shown)
                shown = int(record.share_read * size)
            if record is None:
                notices.say(f"{path} has no records")


class _Reader:
    """Turns files into documents that fit a row, and notes what becomes of the rest."""

    def __init__(self, seq: int, overlong: Overlong, skip_bad: bool) -> None:
        self._seq, self._overlong, self._skip_bad = seq, overlong, skip_bad
        self._place = ""
        self.records = 0
        self.notices = Notices()

    def note(self, notice: str) -> None:
        self.notices.add(notice, self._place)

    def _rendered(self, paths: list[Path], encoder: Encoder) -> Iterator[Rendered]:
        for record in _records(paths, self.notices):
            self._place = record.place
            self.records += not isinstance(record.value, Text) or record.value.ends
            try:
                if isinstance(record.value, Error):
                    raise record.value
                example = example_of(record.value)
                if isinstance(example, Text) and not example.text.strip():
                    self.note("empty texts are left out")
                else:
                    yield encoder.render(record.place, example)
            except NoTemplate:
                raise
            except (Error, RecursionError) as error:
                if not self._skip_bad:
                    raise Error(f"{record.place}: {error}") from None
                self.notices.add("bad records are left out", f"{record.place}: {error}")

    def documents(self, paths: list[Path], encoder: Encoder) -> Iterator[Tokens]:
        refused, longest = 0, (0, "")
        for group in in_groups(self._rendered(paths, encoder), lambda each: len(each.text)):
            for each, tokens in zip(group, encoder.tokenize(group), strict=True):
                if each.spans is None:
                    pieces = encoder.pieces(tokens, self._seq)
                    yield from (piece for piece in pieces if piece.taught.any())
                elif len(tokens) > self._seq and self._overlong == "refuse":
                    refused += 1
                    longest = max(longest, (len(tokens), each.place), key=lambda pair: pair[0])
                elif not refused and (fitted := self._fitted(tokens, each.place)):
                    yield fitted
        if refused:
            raise Error(
                f"{counted(refused, 'conversation')} of {self.records:,} cannot fit a row of "
                f"{self._seq} tokens. The longest is {longest[1]}. Pass --seq {longest[0]} to hold "
                "them all, or else --overlong cut or --overlong drop"
            )

    def _fitted(self, tokens: Tokens, place: str) -> Tokens | None:
        if len(tokens) > self._seq and self._overlong == "drop":
            self.notices.add("conversations longer than a row are dropped", place)
            return None
        if not tokens.taught[: self._seq].any():
            self.notices.add("conversations that teach nothing within a row are dropped", place)
            return None
        if len(tokens) > self._seq:
            self.notices.add("conversations longer than a row are cut", place)
        return tokens[: self._seq]
