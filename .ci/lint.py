"""Runs the formatters and linters over the tree. `./dev lint` calls it with the tools on PATH."""

import argparse
import subprocess
import sys
from pathlib import Path

import setting_names
from operator_names import spelled_operators
from tidy import GENERATED, Tidy
from type_names import types_defined_twice

DEFINES = ["-DONNX_ML=1", "-DONNX_NAMESPACE=onnx", "-DOMPI_SKIP_MPICXX", "-DCLI11_COMPILE"]
CPP = (".cc", ".h", ".cu", ".cuh")


def project_files(paths: list[str]) -> list[Path]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [path for path in map(Path, names.splitlines()) if path.exists()]


def tidy_all(files: list[Path], args: argparse.Namespace) -> bool:
    sources = [f for f in files if f.suffix == ".cc" and (args.cuda or "cuda" not in f.parts)]
    target = "x86_64-conda-linux-gnu"
    gcc = next((args.libraries / "lib/gcc" / target).iterdir())
    flags = ["-std=c++20", "-I.", "-isystem", str(GENERATED), "-fopenmp", *DEFINES]
    flags += [f"--target={target}", f"--sysroot={args.libraries / target / 'sysroot'}"]
    flags += ["-nostdinc++", "-idirafter", str(gcc / "include")]
    for folder in ("include/c++", f"include/c++/{target}"):
        flags += ["-isystem", str(gcc / folder)]
    return Tidy(flags, args.cache).check_all(sources)


def run(command: list[str], files: list[Path]) -> bool:
    return not files or subprocess.run([*command, *map(str, files)]).returncode == 0


def report(findings: list[str]) -> bool:
    for finding in findings:
        print(finding)
    return not findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--cuda", action="store_true", help="the CUDA headers are at hand")
    parser.add_argument("--fix", action="store_true", help="reformat, and check nothing")
    parser.add_argument("paths", nargs="*")
    args = parser.parse_args()

    files = project_files(args.paths)
    cpp = [f for f in files if f.suffix in (*CPP, ".proto")]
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
    # Two checks compare files with each other, and are quick, so they always read the whole tree.
    sources = {f: f.read_text() for f in project_files([]) if f.suffix in CPP}
    results = {
        "type names": report(types_defined_twice(sources)),
        "operator names": report(spelled_operators(sources)),
        "clang-format": run(["clang-format", "--dry-run", "--Werror"], cpp),
        "clang-tidy": tidy_all(files, args),
        "settings in messages": setting_names.check(cpp),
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
