"""How the package fails."""

from collections.abc import Iterable
from itertools import islice

_SHOWN = 4


class Error(ValueError):
    """Bad input. The message names the cause and the remedy; no file or module has changed."""


def some_of(names: Iterable[str]) -> str:
    remaining = iter(names)
    shown = ", ".join(map(repr, islice(remaining, _SHOWN)))
    hidden = sum(1 for _ in remaining)
    return f"{shown} and {hidden} more" if hidden else shown


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
