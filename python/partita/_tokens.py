"""Writes texts as a file of tokens, a few at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from partita._errors import Error
from partita._files import PathLike, staged

# Enough at once for a fast tokenizer to use every core.
_GROUP_CHARACTERS = 1 << 18
_GROUP_TEXTS = 1 << 12

_Item = TypeVar("_Item")


def write_tokens(path: PathLike, texts: Iterable[str], tokenizer: Any) -> int:
    """Writes a language model's data: each text's tokens, and the tokenizer's end token after it.

    Tokens are uint16. Those of a vocabulary over 65,536 are uint32, and partita then needs
    `--token-type uint32`.

    Args:
        path: Ends in ".bin", and appears whole or not at all.
        texts: The documents.
        tokenizer: One of Hugging Face's transformers.

    Returns:
        The number of tokens.
    """
    if Path(path).suffix.lower() != ".bin":
        raise Error(f"partita would not read {path} as tokens; end the name in .bin")
    if (index := Path(path).with_suffix(".idx")).exists():
        raise Error(
            f"partita would take {index} to describe {path}; remove it, or use another name"
        )
    dtype = "<u2" if len(tokenizer) <= 1 << 16 else "<u4"
    end = tokenizer.eos_token_id
    count = 0
    with staged(path) as draft, draft.open("wb") as file:
        for group in in_groups(_checked([texts] if isinstance(texts, str) else texts), len):
            # The warning about long texts does not apply, as partita cuts the file into windows.
            for ids in tokenizer(group, return_attention_mask=False, verbose=False)["input_ids"]:
                if end is not None and ids[-1:] != [end]:
                    ids.append(end)
                file.write(np.array(ids, dtype).tobytes())
                count += len(ids)
        if count == 0:
            raise Error(f"there is no text to write to {path}; a generator gives its texts once")
    return count


def in_groups(
    items: Iterable[_Item], characters_of: Callable[[_Item], int]
) -> Iterator[list[_Item]]:
    """As many at a time as a tokenizer should get."""
    group: list[_Item] = []
    characters = 0
    for item in items:
        group.append(item)
        characters += characters_of(item)
        if characters >= _GROUP_CHARACTERS or len(group) == _GROUP_TEXTS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _checked(texts: Iterable[object]) -> Iterator[str]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise Error(f"text {index} is of type {type(text).__name__}; give each as a str")
        if text := text.removeprefix("\N{BYTE ORDER MARK}"):
            yield text
