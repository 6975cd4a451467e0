"""Writes files so that they appear whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from partita._errors import Error

PathLike = str | os.PathLike[str]

_MAPS = Path("/proc/self/maps")


def refuse_source(path: PathLike, addresses: Iterable[int]) -> None:
    """Refuses a file that is mapped at one of the addresses, as those of loaded tensors are."""
    if not _MAPS.exists():  # Only Linux has it.
        return
    target, addresses = os.fsencode(Path(path).resolve()), list(addresses)
    for line in _MAPS.read_bytes().splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if name == target and any(start <= address < end for address in addresses):
            raise Error(f"{path} holds the tensors that are to be written; name another file")


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Gives a path of the same name in an empty folder, whose files move into place on success."""
    target = Path(path).resolve()
    if target.is_dir():
        raise Error(f"{path} is a folder; name a file in it")
    if not target.parent.is_dir():
        raise Error(f"{path}: there is no folder {target.parent}; create it first")
    with TemporaryDirectory(prefix=".partita-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        # The named file goes last, as it may refer to the others.
        for written in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
            with written.open("rb") as file:
                os.fsync(file.fileno())
            written.replace(target.with_name(written.name))
