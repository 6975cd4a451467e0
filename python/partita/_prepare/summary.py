"""What `prepare` reports."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from partita._errors import printable

_SHOWN_CHARACTERS = 400  # Of each stretch of the example.


@dataclass(frozen=True)
class Written:
    """One file of rows."""

    path: Path
    documents: int  # Conversations, texts and pieces of long texts.
    rows: int
    seq: int
    tokens: int  # Without the padding.
    taught: int

    @property
    def fill(self) -> float:
        return self.tokens / (self.rows * self.seq)

    def __str__(self) -> str:
        return (
            f"{self.path}: {counted(self.documents, 'document')} in {counted(self.rows, 'row')} "
            f"of {self.seq:,}, {self.fill:.1%} full; {self.tokens:,} tokens, {self.taught:,} taught"
        )


@dataclass(frozen=True)
class Summary:
    train: Written
    held_out: Written | None
    records: int  # That were read, whatever became of them.
    notices: list[str]
    example: list[tuple[str, bool]]  # Stretches of one document, and whether each is taught.

    def __str__(self) -> str:
        stretches = (f"[[{_short(s)}]]" if taught else _short(s) for s, taught in self.example)
        lines = [
            "An example, with what is taught in [[ ]]:\n",
            "".join(stretches).rstrip("\n") + "\n",
            *(f"notice: {notice}" for notice in self.notices),
            f"Read {counted(self.records, 'record')}",
            *(str(file) for file in (self.train, self.held_out) if file),
        ]
        return printable("\n".join(lines))


class Notices:
    """Says each thing once, with how many records it concerns and which came first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._general: list[str] = []

    def say(self, notice: str) -> None:
        """One that concerns no record."""
        self._general.append(notice)

    def add(self, notice: str, place: str) -> None:
        self._counts[notice] += 1
        self._firsts.setdefault(notice, place)

    def lines(self) -> list[str]:
        return self._general + [
            f"{notice} ({counted(count, 'record')}, first {self._firsts[notice]})"
            for notice, count in self._counts.items()
        ]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
