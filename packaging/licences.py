"""Collects the licence of everything that the archive ships or has compiled in."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

ENVIRONMENT = Path(__file__).resolve().parent.parent / "third_party/environments/libraries.yml"
NOT_COMPILED_IN = {"gmock", "gtest", "gxx_linux-64"}
PREFACE = """\
Each folder holds the licence of software that this archive ships or has compiled in.
cudnn-frontend and cutlass, where present, are NVIDIA's packages on PyPI. The others are
conda-forge's packages, whose recipes name their sources. Their binaries differ only in the paths
and library names that they record, and in symbols stripped.

"""


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    build: str
    licence: str
    files: frozenset[Path]
    unpacked: Path  # In the installer's cache.


def read_packages(libraries: Path) -> dict[str, Package]:
    records = (json.loads(file.read_text()) for file in libraries.glob("conda-meta/*.json"))
    return {
        record["name"]: Package(
            name=record["name"],
            version=record["version"],
            build=record["build"],
            licence=record["license"],
            files=frozenset(libraries.resolve() / name for name in record["files"]),
            unpacked=Path(record["extracted_package_dir"]),
        )
        for record in records
    }


def owner(file: Path, packages: dict[str, Package]) -> str:
    real = file.resolve()
    for package in packages.values():
        if real in package.files:
            return package.name
    sys.exit(f"no package owns {file}, so its licence is unknown")


def texts_of(package: Package, packages: dict[str, Package]) -> dict[Path, Path]:
    """Each text by the name that it gets."""
    if "GCC-exception" in package.licence:
        # GCC's packages carry only the exception, and the linker's has the GPL itself.
        exception = next(
            file for file in packages["libgcc"].files if file.name == "RUNTIME.LIBRARY.EXCEPTION"
        )
        gpl = packages["ld_impl_linux-64"].unpacked / "info/licenses/COPYING3"
        return {Path(file.name): file for file in (exception, gpl)}
    folder = package.unpacked / "info/licenses"
    return {file.relative_to(folder): file for file in folder.rglob("*") if file.is_file()}


def add(folder: Path, texts: dict[Path, Path], installed: Path) -> None:
    if not texts or not all(text.is_file() for text in texts.values()):
        sys.exit(
            f"the licence of {folder.name} is missing, as it is once the installer's cache has "
            f"been cleaned. Delete {installed}, and ./dev will install it again"
        )
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(text, folder / name)


def collect(folder: Path, libraries: Path, shipped: list[Path], from_pip: list[Path]) -> None:
    """`shipped` are files of `libraries`. Each of `from_pip` is a package's folder, NAME-DIGEST."""
    packages = read_packages(libraries)
    asked_for = set(re.findall(r"^  - ([\w-]+)=", ENVIRONMENT.read_text(), re.MULTILINE))
    names = {owner(file, packages) for file in shipped} | (asked_for - NOT_COMPILED_IN)
    index = PREFACE
    for package in (packages[name] for name in sorted(names)):
        add(folder / package.name, texts_of(package, packages), libraries)
        index += f"{package.name} {package.version} {package.build}: {package.licence}\n"
    for installed in from_pip:
        texts = {Path(file.name): file for file in installed.glob("*.dist-info/licenses/*")}
        add(folder / installed.name.rpartition("-")[0], texts, installed)
    (folder / "README").write_text(index)
