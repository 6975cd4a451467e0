"""Finds what programs and libraries need, and frees them from where they were built."""

import os
import re
import subprocess
import sys
from pathlib import Path

# Where a library looks besides its own folder and the archive's lib.
MORE_FOLDERS = {
    "libibverbs.so.1": ["$ORIGIN/libibverbs"],
    "libpartita_cuda.so": ["/usr/local/cuda/lib64"],
}


def tool(libraries: Path, name: str) -> Path:
    return libraries / f"bin/x86_64-conda-linux-gnu-{name}"


def patchelf(*arguments: str | Path) -> str:
    return subprocess.check_output(["patchelf", *arguments], text=True).strip()


def soname(library: Path) -> str:
    return patchelf("--print-soname", library)


def direct_needs(file: Path) -> list[str]:
    return patchelf("--print-needed", file).split()


def needed_from(folder: Path, files: list[Path]) -> set[Path]:
    """What they load from `folder`. The host supplies the rest: the C library, and NVIDIA's."""
    listing = subprocess.check_output(["ldd", *files], text=True, env={"PATH": os.defpath})
    if missing := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"cannot find {', '.join(sorted(set(missing)))}, which the archive needs")
    found = map(Path, re.findall(r"=> (.+) \(0x", listing))
    root = folder.resolve()
    return {
        folder / file.parent.resolve().relative_to(root) / file.name
        for file in found
        if file.parent.resolve().is_relative_to(root)
    }


def erase_build_paths(file: Path, libraries: Path) -> None:
    """Overwrites the toolchain's path with one as long that leads nowhere."""
    content = file.read_bytes()
    for prefix in (libraries, libraries.resolve()):
        # The host lists the drivers of its own InfiniBand cards.
        drivers = b"/etc/libibverbs.d"
        content = content.replace(bytes(prefix) + drivers, b"/" * len(bytes(prefix)) + drivers)
        for path in map(bytes, (prefix, prefix.parent)):
            content = content.replace(path, b"/absent".ljust(len(path), b"/"))
    file.write_bytes(content)


def relocate(file: Path, top: Path, libraries: Path) -> None:
    """Sets RUNPATH, which LD_LIBRARY_PATH overrules, so a cluster's MPI can take our place."""
    to_lib = os.path.relpath(top / "lib", file.parent)
    folders = [f"$ORIGIN/{to_lib}", *MORE_FOLDERS.get(file.name, [])]
    if file.parent.name == "ucx":
        folders.append("$ORIGIN")  # Its transports need each other.
    patchelf("--set-rpath", ":".join(folders), file)
    erase_build_paths(file, libraries)


def pin(program: Path, names: list[str]) -> None:
    """Names these libraries of the archive by path, so that LD_LIBRARY_PATH cannot replace them."""
    patchelf(
        *(word for name in names for word in ("--add-needed", f"$ORIGIN/../lib/{name}")), program
    )
