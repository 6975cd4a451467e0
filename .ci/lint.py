"""Runs the formatters and linters over the tree. `./dev lint` calls it with the tools on PATH."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

GENERATED = Path("bazel-bin")
INCLUDE = re.compile(r'^\s*#\s*(?:include|define HWY_TARGET_INCLUDE) "([^"]+)"', re.MULTILINE)
DEFINES = ["-DONNX_ML=1", "-DONNX_NAMESPACE=onnx", "-DOMPI_SKIP_MPICXX"]


def project_files(paths: list[str]) -> list[Path]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [path for path in map(Path, names.splitlines()) if path.exists()]


@cache
def direct_includes(path: Path) -> list[Path]:
    candidates = (
        folder / name
        for name in INCLUDE.findall(path.read_text())
        for folder in (Path(), GENERATED)
    )
    return [candidate for candidate in candidates if candidate.exists()]


def content_key(source: Path, flags: list[str]) -> str:
    """Changes whenever the source, a project header that it reaches, or the set-up does."""
    seen, pending = {source}, [source]
    while pending:
        found = set(direct_includes(pending.pop())) - seen
        seen |= found
        pending += found
    digest = hashlib.sha256(" ".join(flags).encode())
    for path in [Path(".clang-tidy"), Path("third_party/environments/linters.yml"), *sorted(seen)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def tidy(flags: list[str], cache_folder: Path, source: Path) -> bool:
    stamp = cache_folder / content_key(source, flags)
    if stamp.exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def tidy_all(files: list[Path], args: argparse.Namespace) -> bool:
    sources = [f for f in files if f.suffix == ".cc" and (args.cuda or "cuda" not in f.parts)]
    target = "x86_64-conda-linux-gnu"
    gcc = next((args.libraries / "lib/gcc" / target).iterdir())
    flags = ["-std=c++20", "-I.", "-isystem", str(GENERATED), "-fopenmp", *DEFINES]
    flags += [f"--target={target}", f"--sysroot={args.libraries / target / 'sysroot'}"]
    flags += ["-nostdinc++", "-idirafter", str(gcc / "include")]
    for folder in ("include/c++", f"include/c++/{target}"):
        flags += ["-isystem", str(gcc / folder)]
    args.cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(partial(tidy, flags, args.cache), sources)))


def run(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *map(str, files)]).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--cuda", action="store_true", help="the CUDA headers are at hand")
    parser.add_argument("--fix", action="store_true", help="reformat, and check nothing")
    parser.add_argument("paths", nargs="*")
    args = parser.parse_args()

    files = project_files(args.paths)
    cpp = [f for f in files if f.suffix in (".cc", ".h", ".cu", ".cuh", ".proto")]
    bazel = [f for f in files if f.suffix in (".bazel", ".bzl") or f.name == "WORKSPACE"]
    python = [f for f in files if f.suffix == ".py"]
    if args.fix:
        fixes = [
            (["clang-format", "-i"], cpp),
            (["buildifier"], bazel),
            (["ruff", "format"], python),
        ]
        return 0 if all([run(command, chosen) for command, chosen in fixes]) else 1

    # Bazel's own C++ rules are used on purpose, so that the build downloads nothing.
    native_rules = ",".join(f"-native-cc-{rule}" for rule in ("binary", "library", "test"))
    native_rules += ",-native-cc-toolchain,-native-cc-toolchain-suite,-native-sh-test"
    results = {
        "clang-format": run(["clang-format", "--dry-run", "--Werror"], cpp),
        "clang-tidy": tidy_all(files, args),
        "buildifier": run(
            ["buildifier", "--mode=check", "--lint=warn", f"--warnings={native_rules}"], bazel
        ),
        "ruff check": run(["ruff", "check", "--quiet"], python),
        "ruff format": run(["ruff", "format", "--quiet", "--check"], python),
        "mypy": run(["mypy", "--strict"], [f for f in python if f.parts[0] != "tests"]),
    }
    for name, passed in results.items():
        print(f"{'ok  ' if passed else 'FAIL'}  {name}")
    failed = list(results.values()).count(False)
    print(f"{len(results) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
