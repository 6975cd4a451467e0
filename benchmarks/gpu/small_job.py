"""Trains a small GPT-2 on text, and holds its losses against those of one CPU rank in float32.

Flags that it does not know go to `partita train`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import english_text

CONFIG = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 128, "n_layer": 4, "n_head": 2}
JOB = "--batch 8 --seq 64 --steps 6 --lr 0.001 --clip 1 --dropout 0 --threads 1"
TOLERANCES = {"fp32": 2e-4, "bf16": 2e-2}  # Relative, for each step's loss.
UNCAPTURED = "with no graph"


def train(
    folder: Path, launcher: list[str], flags: list[str], environment: dict[str, str]
) -> tuple[list[float], str]:
    """Gives the losses, and what it said."""
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    command = [*launcher, "partita", "train", str(folder / "config.json"), *JOB.split()]
    command += [f"--data={folder / 'text.txt'}", f"--metrics={metrics}", *flags]
    said = ""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or []:  # As it comes, since a job that hangs is killed.
            print(line, end="", flush=True)
            said += line
    if process.returncode != 0:
        sys.exit(f"partita train {' '.join(flags)} ended with status {process.returncode}")
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()], said


def require_the_way(said: str, args: argparse.Namespace) -> None:
    """Right losses would show nothing if the job had gone another way than the one under test."""
    if args.nccl_by and "through NCCL" not in said:
        sys.exit("the traffic did not go through NCCL")
    if args.captured and UNCAPTURED in said:
        sys.exit("the step did not become a CUDA graph")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=list(TOLERANCES), default="fp32")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--nccl-by", metavar="WRAPPER", help="starts each rank; NCCL must be used")
    parser.add_argument("--captured", action="store_true", help="the step must be a CUDA graph")
    args, flags = parser.parse_known_args()
    launcher = []
    if args.ranks > 1:
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(args.ranks)]
        launcher += [args.nccl_by] * bool(args.nccl_by)
    flags += ["--device", args.device, "--precision", args.precision]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "text.txt").write_bytes(english_text().encode())
        # compute-sanitizer fails a program that never calls CUDA.
        expected, _ = train(folder, [], ["--device", "cpu"], os.environ | {"RUN_UNDER": ""})
        losses, said = train(folder, launcher, flags, dict(os.environ))

    print(f"one CPU rank: {expected}\nthis job:     {losses}")
    for step, (got, want) in enumerate(zip(losses, expected, strict=True), 1):
        if not abs(got / want - 1) <= TOLERANCES[args.precision]:
            sys.exit(f"the loss of step {step} is {got}, not {want}")
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")
    if args.device == "cuda":
        require_the_way(said, args)


if __name__ == "__main__":
    main()
