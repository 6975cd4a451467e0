"""Turns conversations and texts into tokens, of which some are taught."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from partita._errors import Error, some_of
from partita._files import PathLike
from partita._prepare.formats import Chat, Text
from partita._prepare.replies import Span, strings_in
from partita._prepare.template import Template

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class NoTemplate(Error):
    """The fault is the model's, and not a line's."""


@dataclass(frozen=True)
class Rendered:
    place: str
    text: str
    spans: list[Span] | None = None  # What is taught. All of plain text is.
    has_template: bool = False  # Then the text has all its special tokens already.
    ends: bool = True


@dataclass(frozen=True)
class Tokens:
    ids: Any  # int32
    taught: Any  # For each token, whether the one before it has it as its label.

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: Any) -> "Tokens":
        return Tokens(self.ids[part], self.taught[part])


def load_tokenizer(folder: PathLike) -> Any:
    if not Path(folder).is_dir():
        raise Error(f"there is no folder {folder}; a model on the hub is named as OWNER/NAME")
    if not any(Path(folder, name).exists() for name in _TOKENIZER_FILES):
        raise Error(
            f"{folder} has no tokenizer; download the model's tokenizer.json and its config"
        )
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises no narrower type.
        if "trust_remote_code" in str(error):
            raise Error(
                f"the tokenizer in {folder} needs the folder's own code, which is never run. If "
                "you trust it, load it yourself and give it to partita.prepare"
            ) from None
        raise Error(f"the tokenizer in {folder} cannot be loaded: {error}") from None


def _templates(tokenizer: Any, choice: PathLike | None) -> dict[str, str]:
    """By their names in transformers, which are "default" and "tool_use"."""
    if choice is None:
        found = tokenizer.chat_template
    elif choice == "none":
        return {}
    elif Path(choice).is_dir():
        if not (found := load_tokenizer(choice).chat_template):
            raise Error(f"{choice} has no chat template")
    else:
        try:
            found = Path(choice).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Error(f"the chat template {choice} cannot be read ({error})") from None
    return {"default": found} if isinstance(found, str) else dict(found or {})


def _stops(tokenizer: Any) -> list[int]:
    """The tokens at which `generate` stops, if the tokenizer's folder says."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(Path(tokenizer.name_or_path, "generation_config.json").read_bytes())
        return [int(token) for token in np.ravel(config["eos_token_id"])]
    return []


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        chat_template: PathLike | None,
        options: Mapping[str, Any],
        note: Callable[[str], None],
    ) -> None:
        if not tokenizer.is_fast:
            raise Error(
                "the tokenizer does not say where its tokens lie; it needs a tokenizer.json"
            )
        self._tokenizer, self._options, self._note = tokenizer, dict(options), note
        self._sources = _templates(tokenizer, chat_template)
        names = re.findall(r"\w+", " ".join(self._sources.values()))
        if unread := sorted(options.keys() - names):
            raise Error(f"the chat template has no variable {some_of(unread)}")
        added = {i: t for i, t in tokenizer.added_tokens_decoder.items() if t.content.strip()}
        self._added_ids = set(added)
        stops = _stops(tokenizer) if tokenizer.name_or_path else []
        self._runs_past = {t.content: i for i, t in added.items() if stops and i not in stops}
        self._added_token = _any_of([token.content for token in added.values()])
        self._special_token = _any_of([token.content for token in added.values() if token.special])
        self._template = lru_cache(maxsize=64)(self._make_template)
        first = tokenizer("a")["input_ids"][:1]
        self._start = first if first == [tokenizer.bos_token_id] else []
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.padding: int = (self._end or [0])[0]
        self.vocabulary: int = max(tokenizer.get_vocab().values()) + 1

    def _make_template(self, name: str, options: str) -> Template:
        source = self._sources[name]
        return Template(self._tokenizer, source, json.loads(options), self._added_token, self._note)

    def _render_chat(self, place: str, chat: Chat) -> Rendered:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if name in self._sources:
            if self._special_token.search("\0".join(strings_in([chat.messages, chat.tools]))):
                self._note("a turn's text spells a special token, and is read as that token")
            options = json.dumps(self._options | chat.options, sort_keys=True)
            template = self._template(name, options)
            if template.end in self._runs_past:
                self._note(
                    f"replies end with {template.end!r}, at which the model does not stop; add "
                    f"{self._runs_past[template.end]} to eos_token_id in its generation_config.json"
                )
            return Rendered(place, *template.apply(chat), has_template=True)
        if chat.pair is None or chat.tools:
            raise NoTemplate(
                f"{place} is a conversation, but the model has no chat template. Use its "
                "instruction-tuned version, or give a template with --chat-template FILE"
            )
        self._note("there is no chat template, so the completion follows the prompt as it is")
        text = "".join(chat.pair)
        return Rendered(place, text, [(len(chat.pair[0]), len(text))])

    def render(self, place: str, example: Chat | Text) -> Rendered:
        if isinstance(example, Text):
            rendered = Rendered(place, example.text, ends=example.ends)
        else:
            rendered = self._render_chat(place, example)
        if half := _HALF_CHARACTER.search(rendered.text):
            raise Error(f"it has {half[0]!a}, which is half of a character")
        return rendered

    def _taught(self, ids: list[int], offsets: list[Span], spans: list[Span]) -> Any:
        taught = np.zeros(len(ids), bool)
        for start, end in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # Some added tokens swallow the space after them, and so reach into the reply.
            if first < len(ids) and offsets[first][0] < start and ids[first] in self._added_ids:
                first += 1
            last = len(ids) if end >= offsets[-1][1] else bisect_left(offsets, (end,))
            taught[first:last] = True
        return taught

    def tokenize(self, group: list[Rendered]) -> Iterator[Tokens]:
        encoded = self._tokenizer(
            [each.text for each in group],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=True,
            verbose=False,  # It would warn of long texts.
        )
        columns = group, encoded["input_ids"], encoded["offset_mapping"]
        for each, ids, offsets in zip(*columns, strict=True):
            taught = np.ones(len(ids), bool)
            if each.spans is not None and ids:
                taught = self._taught(ids, offsets, each.spans)
            if not each.has_template:
                start = self._start if ids[:1] != self._start else []
                end = self._end if each.ends and ids[-1:] != self._end else []
                ids = start + ids + end
                taught = np.concatenate(
                    [np.zeros(len(start), bool), taught, np.ones(len(end), bool)]
                )
            taught[:1] = False
            yield Tokens(np.array(ids, np.int32), taught)

    def pieces(self, text: Tokens, seq: int) -> Iterator[Tokens]:
        """Each starts as a text does, then repeats one token, so every token is taught once."""
        lead = len(self._start) if seq > 2 else 0
        for first in range(lead, max(len(text) - 1, lead + 1), seq - lead - 1):
            piece = text[np.r_[:lead, first : min(first + seq - lead, len(text))]]
            piece.taught[: lead + 1 if first > lead else 1] = False
            yield piece

    def decode(self, ids: Any) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
