"""Finds the `partita` program, and says what it must find in turn."""

import os
import shutil
import sys
from pathlib import Path

from partita._errors import Error

_IN_WHEEL = Path(__file__).parent / "_runtime/bin/partita"


def find_program() -> str | None:
    """The wheel's own, or else the one on PATH."""
    if _IN_WHEEL.exists():
        return str(_IN_WHEEL)
    found = shutil.which("partita")
    # A wheel's script may be running a checkout's package, and must not start itself.
    return None if found == sys.argv[0] else found


def require_program() -> str:
    if program := find_program():
        return program
    raise Error("the program `partita` is not on PATH; install partita's wheel, or its archive")


def program_environment() -> dict[str, str]:
    """It uses this Python, and NVIDIA's libraries in the wheels that PyTorch depends on."""
    # cuDNN and NCCL for another CUDA have the same names, and would hide the system's.
    homes = [Path(folder) for folder in sys.path if Path(folder, "nvidia/cu13").is_dir()]
    wheels = [str(lib) for home in homes for lib in sorted(home.glob("nvidia/*/lib"))]
    libraries = [os.environ.get("LD_LIBRARY_PATH", ""), *filter(os.path.isabs, wheels)]
    return os.environ | {
        "PARTITA_PYTHON": sys.executable,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }
