"""partita against torch.compile on one GPU, in bf16 with float32 master weights and AdamW.

    python3 benchmarks/gpu/race.py [JOB...]    with partita on PATH, and a PyTorch for CUDA

It prints tables in Markdown, and its status is 1 if a target is missed. docs/cuda.md has the
method. With --tiny it runs small models on the CPU, only to try this script.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from workloads import FULL, ROOT, TINY, Workload

PEER = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("torch_side.py"))]
CACHES = ["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
FIRST_STEP_TARGET = 5  # Times as fast.


@dataclass
class Side:
    """One way to run a job. Each run is a new process, and the first finds its caches empty."""

    name: str
    command: list[str]
    folder: Path
    runs: list[dict[str, Any]] = field(default_factory=list)

    def run(self, *flags: str) -> dict[str, Any]:
        environment = os.environ | {name: str(self.folder / self.name / name) for name in CACHES}
        paths = [str(ROOT / "benchmarks/cpu"), os.environ.get("PYTHONPATH")]  # For models.py.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        done = subprocess.run(
            [*self.command, *flags], env=environment, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(f"{self.name} failed:\n{done.stderr[-4000:]}")
        for line in done.stderr.splitlines():
            if line.startswith("warning") and not self.runs:
                print(f"  {line}", file=sys.stderr)
        return dict(json.loads(done.stdout.splitlines()[-1] if self.is_peer else done.stdout))

    @property
    def is_peer(self) -> bool:
        return self.command[0] == PEER[0]

    def take_turn(self, steps: int) -> None:
        self.runs.append(self.run(f"--steps={steps}"))
        milliseconds = 1e3 * self.runs[-1]["step_seconds"]
        print(f"  {self.name:64} {milliseconds:9.2f} ms", file=sys.stderr, flush=True)

    def typical(self, key: str) -> float:
        return float(median(run[key] for run in self.runs))


def our_sides(name: str, job: Workload, folder: Path, args: argparse.Namespace) -> list[Side]:
    flags = [f"--batch={job.batch}", "--precision=bf16", "--dropout=0", "--json"]
    flags += [f"--device={'cpu' if args.tiny else 'cuda'}"]
    flags += [f"--cluster={args.cluster}"] * bool(args.cluster)
    if job.config:
        (folder / "config.json").write_text(json.dumps(job.config))
        models = {"config.json": [str(folder / "config.json"), f"--seq={job.seq}"]}
    else:
        exported = folder / "model.onnx"
        Side("export", [*PEER, name, *["--tiny"] * args.tiny], folder).run(f"--export={exported}")
        models = {"ONNX": [str(exported)]}
    if name == "gpt2" and args.gpt2_onnx:
        models["ONNX"] = [args.gpt2_onnx]
    return [
        Side(f"{job.title}, from {source}", ["partita", "bench", *model, *flags], folder)
        for source, model in models.items()
    ]


def peer_sides(name: str, job: Workload, folder: Path, args: argparse.Namespace) -> list[Side]:
    choices = [[f"--mode={mode}" for mode in args.modes]]
    if job.config:
        words = job.config["vocab_size"]
        choices.append([f"--vocabulary={size}" for size in sorted({words, words + -words % 128})])
        choices.append(["--attention=flash"] + ["--attention=cudnn"] * (not args.tiny))
    command = [*PEER, name, *["--tiny"] * args.tiny]
    return [
        Side(" ".join(flags).replace("--", ""), [*command, *flags], folder)
        for flags in product(*choices)
    ]


def print_table(rows: list[list[str]]) -> None:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


def print_contest(job: Workload, ours: Side, best: Side, peers: list[Side]) -> bool:
    """In memory and in the first step, we face whichever of the peer's ways did best there."""
    ratios = [
        theirs["step_seconds"] / mine["step_seconds"]
        for mine, theirs in zip(ours.runs, best.runs, strict=True)
    ]
    steps = [side.typical("step_seconds") for side in (ours, best)]
    peaks = [ours.typical("peak_bytes"), min(peer.typical("peak_bytes") for peer in peers)]
    cold = [side.runs[0]["first_step_seconds"] for side in (ours, *peers)]
    firsts = [cold[0], min(cold[1:])]
    lines = [
        ("step, ms", 1e-3, steps, median(ratios), job.target),
        ("peak memory, GB", 1e9, peaks, peaks[1] / peaks[0], 1),
        ("cold first step, s", 1, firsts, firsts[1] / firsts[0], FIRST_STEP_TARGET),
    ]
    print(f"## {ours.name}\n\n{best.runs[0]['setting']}, fastest with {best.name}.")
    print(f"The rounds' ratios lie from {min(ratios):.2f} to {max(ratios):.2f}.\n")
    print_table(
        [["", "partita", "PyTorch", "PyTorch / partita", "target"]]
        + [
            [title, *(f"{figure / unit:.4g}" for figure in figures), f"{ratio:.2f}"]
            + [f"{target:.2f}, {'met' if ratio >= target else 'MISSED'}"]
            for title, unit, figures, ratio, target in lines
        ]
    )
    return all(ratio >= target for *_, ratio, target in lines)


def print_prediction(ours: Side) -> None:
    rows = [["", "measured", "predicted", "error"]]
    for title, key, unit in (("step, ms", "step_seconds", 1e-3), ("memory, GB", "peak_bytes", 1e9)):
        measured, predicted = ours.typical(key), ours.typical(f"predicted_{key}")
        error = f"{predicted / measured - 1:+.1%}"
        rows.append([title, f"{measured / unit:.4g}", f"{predicted / unit:.4g}", error])
    print_table(rows)


def print_kernels(kernels: list[dict[str, Any]]) -> None:
    rows = [["share of the step", "ms", "calls", "share of its roofline", "kernel"]]
    for kernel in kernels:
        roofline = kernel["roofline_share"]
        rows.append(
            [f"{kernel['share']:.1%}", f"{1e3 * kernel['seconds']:.3f}", str(kernel["calls"])]
            + [f"{roofline:.0%}" if roofline else "", f"{kernel['name']} {kernel['operands']}"]
        )
    print_table(rows)


def race(name: str, folder: Path, args: argparse.Namespace) -> bool:
    job = (TINY if args.tiny else FULL)[name]
    ours = our_sides(name, job, folder, args)
    peers = peer_sides(name, job, folder, args)
    for side in ours + peers:
        side.take_turn(args.steps)
    best = min(peers, key=lambda peer: peer.typical("step_seconds"))
    for side in [*ours, best] * (args.rounds - 1):
        side.take_turn(args.steps)
    met = True
    for side in ours:
        met &= print_contest(job, side, best, peers)
        print_prediction(side)
        profile = side.run("--profile")["profile"]
        print_kernels(profile["operators"])
        print_kernels(profile["kernels"][: args.kernels])
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(FULL)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed in each round")
    parser.add_argument("--kernels", type=int, default=15, help="how many of the slowest to list")
    parser.add_argument("--modes", nargs="+", default=["default"], help="torch.compile's, to try")
    parser.add_argument("--gpt2-onnx", metavar="FILE", help="an export of GPT-2 124M, to run too")
    parser.add_argument("--cluster", metavar="FILE", help="from partita calibrate")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not set(args.jobs) <= set(FULL) or min(args.rounds, args.steps) < 1:
        parser.error(f"the jobs are {', '.join(FULL)}, and the counts must be positive")
    met = True
    for name in args.jobs or FULL:
        with tempfile.TemporaryDirectory() as folder:
            met &= race(name, Path(folder), args)
    return 0 if met or args.tiny else 1


if __name__ == "__main__":
    sys.exit(main())
