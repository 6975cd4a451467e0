"""Writes files so that they appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from partita._errors import Error

PathLike = str | os.PathLike[str]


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
