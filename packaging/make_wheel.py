"""Makes the wheel: the Python package, with the archive's programs and libraries inside it.

`./dev wheel` calls it with patchelf on PATH. It prints the wheel's path.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
# Only the wheel has this script. An install from source would hide the program with it.
SCRIPTS = "[console_scripts]\npartita = partita.__main__:start\n"


def python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-B", *arguments], check=True, stdout=subprocess.DEVNULL)


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def platform_of(runtime: Path) -> str:
    """PEP 600's tag, for the newest glibc that any file needs."""
    files = (file for file in runtime.rglob("*") if file.is_file())
    minors = (
        minor for file in files for minor in re.findall(rb"GLIBC_2\.(\d+)", file.read_bytes())
    )
    return f"manylinux_2_{max(map(int, minors))}_x86_64"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put it")
    parser.add_argument("built", help="as for assemble.py, like the others")
    parser.add_argument("libraries")
    args, cuda = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        python("-m", "flit_core.wheel", "--outdir", scratch, HERE.parent / "python")
        python("-m", "wheel", "unpack", "--dest", scratch / "open", only(scratch, "*.whl"))
        top = only(scratch / "open", "*")
        runtime, info = top / "partita/_runtime", only(top, "*.dist-info")
        python(HERE / "assemble.py", args.built, args.libraries, runtime, "--no-library", *cuda)
        (runtime / "licenses").rename(info / "licenses")
        (info / "entry_points.txt").write_text(SCRIPTS)
        facts = (info / "WHEEL").read_text().replace("Purelib: true", "Purelib: false")
        (info / "WHEEL").write_text(facts.replace("-any", f"-{platform_of(runtime)}"))
        python("-m", "wheel", "pack", "--dest-dir", scratch, top)
        wheel = only(scratch, "*manylinux*.whl")
        print(shutil.move(wheel, args.folder / wheel.name))


if __name__ == "__main__":
    main()
