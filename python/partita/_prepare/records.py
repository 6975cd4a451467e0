"""Reads the records of a file one at a time, each with its place."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from partita._errors import Error
from partita._prepare.formats import FORMATS, Text, format_of

_BLOCK_CHARACTERS = 1 << 18
_PARQUET_ROWS = 256
_TITLE_LINES = 10  # So many may stand above a table's header.
_LONGEST_JSON_WORD = len("-Infinity")
_BOM = "\N{BYTE ORDER MARK}"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # As "surrogateescape" decodes one.
_NOT_UTF8 = 'it is not UTF-8; save the file as UTF-8, which Excel calls "CSV UTF-8"'
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}

# A record's number, and its value. An Error stands for one after which reading can go on.
Numbered = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Record:
    place: str
    value: Any
    share_read: float  # Of its file.


def _json_lines(file: IO[str]) -> Numbered:
    for number, line in enumerate(file, 1):
        if not (line := line.removeprefix(_BOM).rstrip()):
            continue
        try:
            yield number, Error(_NOT_UTF8) if _STRAY_BYTE.search(line) else json.loads(line)
        except json.JSONDecodeError as error:
            hint = "; if a record spans lines, end the file's name in .json" * (line in "[{")
            yield number, Error(f"it is not JSON ({error.msg}: column {error.colno}){hint}")
        except (RecursionError, ValueError) as error:
            yield number, Error(f"its JSON cannot be read ({error})")


def _json_values(file: IO[str]) -> Numbered:
    """The items of an array, or objects that follow each other."""
    decoder, gap = json.JSONDecoder(), re.compile(rf"[\s,{_BOM}]*")
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = "Unterminated" in error.msg or len(text) - error.pos <= _LONGEST_JSON_WORD
            if is_cut and (more := file.read(max(_BLOCK_CHARACTERS, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, error.pos)
            cause = "the array is not closed" if at == len(text) else error.msg
            raise Error(f"line {line}: it is not JSON ({cause})") from None
        except (RecursionError, ValueError) as error:
            raise Error(f"line {line}: its JSON cannot be read ({error})") from None
        yield line, Error(_NOT_UTF8) if _STRAY_BYTE.search(text, at, end) else value
        line, at = line + text.count("\n", at, end), end


def _header(file: IO[str], delimiters: str) -> tuple[int, dict[str, Any], list[str]]:
    """Its line, its dialect and its names. The names that we know tell the other two."""
    for number, line in enumerate(islice(file, _TITLE_LINES + 1), 1):
        for delimiter in delimiters:
            is_spaced = f"{delimiter} " in line
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
            names = [name.strip().lower() for name in next(csv.reader([line], **dialect))]
            if format_of(names):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise Error(f"line {number}: two columns are called {twice[0]!r}")
                return number, dialect, names
    raise Error(f"line 1: no header names the columns of a known format: {FORMATS}")


def _table(delimiters: str, file: IO[str]) -> Numbered:
    csv.field_size_limit(2**31 - 1)
    above, dialect, names = _header(file, delimiters)
    rows = csv.reader(file, strict=True, **dialect)
    number, delimiter = above + 1, dialect["delimiter"]
    try:
        for cells in rows:
            if any(map(_STRAY_BYTE.search, cells)):
                yield number, Error(_NOT_UTF8)
            elif any(cells[len(names) :]):
                cause = f"it has {len(cells)} cells under {len(names)} names"
                yield number, Error(f"{cause}; put quotes around a cell that holds {delimiter!r}")
            elif any(map(str.strip, cells)) and [c.strip(_BOM).lower() for c in cells] != names:
                yield number, dict(zip(names, cells, strict=False))
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise Error(f"line {number}: its quotes do not match ({error})") from None


def _plain_text(file: IO[str]) -> Numbered:
    """The file is one text, which comes in parts that end with a line."""

    def next_part() -> str:
        return file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS)

    number, part = 1, next_part()
    while part:
        if stray := _STRAY_BYTE.search(part):
            number += part.count("\n", 0, stray.start())
            raise Error(f"line {number}: {_NOT_UTF8}")
        following = next_part()
        yield number, Text(part, ends=not following)
        number, part = number + part.count("\n"), following


_READERS: dict[str, Callable[[IO[str]], Numbered]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_values,
    # A table of one column shows no delimiter, and gets the first.
    ".csv": partial(_table, ",;\t|"),
    ".tsv": partial(_table, "\t,;|"),
    ".txt": _plain_text,
    ".md": _plain_text,
}


def _from_arrow(value: Any, kind: Any) -> Any:
    """Arrow gives each struct the keys of all the others, with nulls, which we take out again."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {k: _from_arrow(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if hasattr(kind, "key_type"):
        return {key: _from_arrow(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(item, kind.value_type) for item in value]
    return value


def _parquet(path: Path, raw: IO[bytes]) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
        schema, count = file.schema_arrow, file.metadata.num_rows
        for number, row in enumerate(rows, 1):
            yield Record(f"{path}, row {number}", _from_arrow(row, schema), number / count)
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise Error(f"{path} cannot be read as Parquet ({error})") from None


def _suffixes(path: Path) -> tuple[str, str]:
    """That of the contents, and that of their compression."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), last) if last in _DECOMPRESSORS else (last, "")


def require_readable(path: Path) -> None:
    if not path.is_file():
        raise Error(f"{path} is a folder; name its files" if path.is_dir() else f"no file {path}")
    if _suffixes(path)[0] not in _READERS and path.suffix.lower() != ".parquet":
        raise Error(
            f"{path}: the end of the name must say what the file holds: .parquet, or one of "
            f"{', '.join(_READERS)}, after which {', '.join(_DECOMPRESSORS)} may follow"
        )


def read_records(path: Path) -> Iterator[Record]:
    kind, compression = _suffixes(path)
    size = max(1, path.stat().st_size)
    with path.open("rb") as raw:
        if kind == ".parquet":
            yield from _parquet(path, raw)
            return
        try:
            data = _DECOMPRESSORS[compression](raw) if compression else raw
            is_wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")
            with text:
                for number, value in _READERS[kind](text):
                    yield Record(f"{path}, line {number}", value, raw.tell() / size)
        except Error as error:
            raise Error(f"{path}, {error}") from None
        except (OSError, EOFError, UnicodeError, csv.Error, lzma.LZMAError, zlib.error) as error:
            raise Error(f"{path} cannot be read ({error})") from None
