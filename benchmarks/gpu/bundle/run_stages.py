"""Tests partita on this host's GPU, and races it against PyTorch.

The host needs CUDA 13, cuDNN 9 and NCCL, as a toolkit or as PyTorch's wheels, and a python3 with
PyTorch, transformers and onnx.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from scheduler import Scheduler
from stages import DEFAULT, DEFAULT_SECONDS, LONG, NAMED_SECONDS, Host


def environment_for(host: Host) -> dict[str, str]:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    # The wheels' libraries come first, so that both sides of the race use the same ones.
    wheels = [folder for path in sys.path for folder in sorted(Path(path).glob("nvidia/*/lib"))]
    libraries = [*wheels, toolkit / "lib64", "/usr/local/nvidia/lib64"]
    return {
        "PATH": f"{host.bundle / 'bin'}:{os.environ['PATH']}:{toolkit / 'bin'}",
        "NVIDIA_LIBRARIES": ":".join(map(str, libraries)),
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "GTEST_COLOR": "no",  # mpirun's ranks write to a terminal, and colours hide their verdict.
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        # Jobs that run side by side would all be bound to the first cores.
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        # Nothing is left behind but the logs.
        **dict.fromkeys(["TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"], str(host.scratch)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"each within 9 minutes. With none: {', '.join(DEFAULT)}, in 8 minutes together. "
        f"The long ones are {', '.join(LONG)}",
    )
    parser.add_argument("--cpu", action="store_true", help="try the bundle without a GPU")
    parser.add_argument(
        "--logs", type=Path, default="logs", metavar="DIR", help="./logs by default"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    args = parser.parse_args()
    parts = DEFAULT | LONG
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    if not 0 < args.patience < float("inf"):
        parser.error("--patience must be a positive number")
    try:
        args.logs.mkdir(parents=True, exist_ok=True)
        (args.logs / "summary.txt").write_text("")
    except OSError as error:
        parser.error(f"cannot write the logs: {error}. Name another folder with --logs")

    scheduler = Scheduler(args.logs, args.patience)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: scheduler.stopping.set())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        bundle = Path(__file__).resolve().parents[3]
        host = Host(bundle, args.logs.resolve(), Path(scratch), "cpu" if args.cpu else "cuda")
        os.environ.update(environment_for(host))
        for name in dict.fromkeys(args.parts):
            scheduler.run(parts[name](host), NAMED_SECONDS)
        if not args.parts:
            waves = (wave for part in DEFAULT.values() for wave in part(host))
            scheduler.run(waves, DEFAULT_SECONDS)
    if args.cpu:
        print("\nThis tried only the bundle: nothing ran on a GPU, in a graph or through NCCL.")
    print(f"\n{scheduler.summary()}", end="")
    return 1 if scheduler.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
