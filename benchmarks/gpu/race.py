"""partita against torch.compile on one GPU, in bf16 with float32 master weights and AdamW.

    python3 benchmarks/gpu/race.py [JOB...]    with partita on PATH, and a PyTorch for CUDA

It prints tables in Markdown. Its status is 1 if a side fails, a target is missed or time runs out
before PyTorch has tried all its ways. docs/gpu-benchmark.md has the method. With --tiny it runs
small models on the CPU, only to try this script.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from workloads import FULL, ROOT, TINY, Workload

PEER = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("torch_side.py"))]
CACHES = ["XDG_CACHE_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
MODES = ["reduce-overhead", "max-autotune"]  # Both use CUDA graphs. The second takes far longer.
FIRST_STEP_TARGET = 5  # Times as fast.
OWN_RUN_SECONDS = 90  # So that a hang of ours leaves time for the rest.
REPORT_SECONDS = 3
LOSS_TOLERANCE = 1e-2  # Relative, between two first losses in bf16.


@dataclass
class Side:
    """One way to run a job. Each run is a new process."""

    name: str
    command: list[str]
    caches: Path
    settings: dict[str, str] = field(default_factory=dict)
    runs: list[dict[str, Any]] = field(default_factory=list)
    failed: bool = False
    ran_out_of_time: bool = False
    metrics: Path | None = None  # If it runs `partita train`, since `bench` takes no data.

    @property
    def is_peer(self) -> bool:
        return self.command[0] == PEER[0]

    def run(self, flag: str, deadline: float) -> dict[str, Any] | None:
        """Without a result it says why, and the race goes on."""
        environment = os.environ | self.settings | {key: str(self.caches / key) for key in CACHES}
        paths = [str(ROOT / "benchmarks/cpu"), os.environ.get("PYTHONPATH")]  # For models.py.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        left = max(0, deadline - time.monotonic())
        limit = left if self.is_peer else min(left, OWN_RUN_SECONDS)
        try:
            done = subprocess.run(
                [*self.command, flag],
                env=environment,
                capture_output=True,
                text=True,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            print(f"{self.name}: no end within {limit:.0f} s.\n", flush=True)
            self.ran_out_of_time = True
            self.failed |= limit < left
            return None
        if done.returncode != 0:
            print(f"{self.name} failed:\n{done.stderr[-1500:]}", flush=True)
            self.failed = True
            return None
        for line in done.stderr.splitlines():
            if line.startswith("warning") and not self.runs:
                print(f"  {line}", file=sys.stderr)
        result = dict(json.loads(done.stdout.splitlines()[-1] if self.is_peer else done.stdout))
        if self.metrics:
            first, *rest = map(json.loads, self.metrics.read_text().splitlines())
            result["first_loss"] = first["loss"]
            result["step_seconds"] = median(step["seconds"] for step in rest)
        return result

    def take_turn(self, steps: int, deadline: float) -> bool:
        if result := self.run(f"--steps={steps + bool(self.metrics)}", deadline):
            self.runs.append(result)
            milliseconds = 1e3 * result["step_seconds"]
            print(f"  {self.name:64} {milliseconds:9.2f} ms", file=sys.stderr, flush=True)
        return bool(result)

    def typical(self, key: str) -> float:
        return float(median(run[key] for run in self.runs))


def our_sides(
    name: str, job: Workload, folder: Path, args: argparse.Namespace, deadline: float
) -> list[Side]:
    flags = [f"--batch={job.batch}", "--precision=bf16", "--dropout=0", "--json"]
    flags += [f"--device={'cpu' if args.tiny else 'cuda'}"]
    flags += [f"--cluster={args.cluster}"] * bool(args.cluster)
    exporter = Side("The export", [*PEER, name, *["--tiny"] * args.tiny], folder / "export")
    if job.has_chats:
        exporter.run(f"--export={folder}", deadline)
        metrics = folder / "metrics.jsonl"
        flags += [f"--data={folder / 'chats.safetensors'}", "--no-shuffle", "--lr=1e-5"]
        flags += [f"--epochs={args.steps + 1}", f"--metrics={metrics}"]
        flags += [f"--lora={job.lora_rank}"] * bool(job.lora_rank)
        command = ["partita", "train", str(folder / "model"), *flags]
        return [Side(job.title, command, folder / "ours", metrics=metrics)]
    if job.config:
        (folder / "config.json").write_text(json.dumps(job.config))
        models = {"config.json": [str(folder / "config.json"), f"--seq={job.seq}"]}
    else:
        exported = folder / "model.onnx"
        exporter.run(f"--export={exported}", deadline)
        models = {"ONNX": [str(exported)]}
    if name == "gpt2" and args.gpt2_onnx:
        models["ONNX"] = [args.gpt2_onnx]
    return [
        Side(
            f"{job.title}, from {source}",
            ["partita", "bench", *model, *flags],
            folder / f"from {source}",
        )
        for source, model in models.items()
    ]


def try_peers(
    name: str, job: Workload, folder: Path, args: argparse.Namespace, deadline: float
) -> list[Side]:
    """Changes one setting at a time, and keeps a change that wins. Only the first way is cold."""
    best = {"mode": "default"}
    changes: list[dict[str, str]] = [{}]
    words = 0 if job.has_chats else job.config.get("vocab_size", 0)
    if job.has_chats:
        best |= {"masking": "sdpa"}
        changes += [{"masking": "flex_attention"}] * (not args.tiny)
    elif job.config:
        best |= {"vocabulary": str(words + -words % 128), "attention": "flash"}
        changes += [{"attention": "cudnn"}] * (not args.tiny)
    if job.is_routed:
        best |= {"experts": "grouped_mm"}
    if not args.quick:
        changes += [{"mode": mode} for mode in args.modes]
        if words % 128:
            changes.append({"vocabulary": str(words)})
    if job.is_routed:
        # The loop over the experts has shapes that change with the data, so it is not compiled.
        changes += [{"mode": "uncompiled"}, {"mode": "uncompiled", "experts": "eager"}]
    sides: list[Side] = []
    for change in changes:
        way = best | change
        flags = [f"--{key}={value}" for key, value in way.items()]
        command = [*PEER, name, *["--tiny"] * args.tiny, f"--folder={folder}", *flags]
        side = Side(f"PyTorch, {' '.join(flags).replace('--', '')}", command, folder / "peer")
        sides.append(side)
        if side.take_turn(args.steps, deadline) and side is fastest(sides):
            best = way
    return sides


def fastest(sides: list[Side]) -> Side:
    return min((side for side in sides if side.runs), key=lambda side: side.typical("step_seconds"))


def print_table(rows: list[list[str]]) -> None:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


def print_contest(job: Workload, ours: Side, best: Side, peers: list[Side]) -> bool:
    """In memory, we face whichever of the peer's ways did best there."""
    ratios = [
        theirs["step_seconds"] / mine["step_seconds"]
        for mine, theirs in zip(ours.runs, best.runs, strict=False)
    ]
    steps = [side.typical("step_seconds") for side in (ours, best)]
    lines = [("step, ms", 1e-3, steps, median(ratios), job.target)]
    if "peak_bytes" in ours.runs[0]:
        peaks = [ours.typical("peak_bytes"), min(peer.typical("peak_bytes") for peer in peers)]
        lines.append(("peak memory, GB", 1e9, peaks, peaks[1] / peaks[0], 1))
    if not job.has_chats:
        firsts = [side.runs[0]["first_step_seconds"] for side in (ours, peers[0])]
        lines.append(("cold first step, s", 1, firsts, firsts[1] / firsts[0], FIRST_STEP_TARGET))
    print(f"## {ours.name}\n\n{best.runs[0]['setting']}, fastest as {best.name}.")
    print(
        f"The ratios of {len(ratios)} round(s) lie from {min(ratios):.2f} to {max(ratios):.2f}.\n"
    )
    print_table(
        [["", "partita", "PyTorch", "PyTorch / partita", "target"]]
        + [
            [title, *(f"{figure / unit:.4g}" for figure in figures), f"{ratio:.2f}"]
            + [f"{target:.2f}, {'met' if ratio >= target else 'MISSED'}"]
            for title, unit, figures, ratio, target in lines
        ]
    )
    return all(ratio >= target for *_, ratio, target in lines)


def losses_agree(ours: Side, best: Side) -> bool:
    mine, theirs = (float(side.runs[0]["first_loss"]) for side in (ours, best))
    agree = abs(mine / theirs - 1) <= LOSS_TOLERANCE
    print(f"The first losses, {mine:.4f} and {theirs:.4f}, {'agree' if agree else 'DIFFER'}.\n")
    return agree


def print_prediction(ours: Side) -> None:
    rows = [["", "measured", "predicted", "error"]]
    for title, key, unit in (("step, ms", "step_seconds", 1e-3), ("memory, GB", "peak_bytes", 1e9)):
        if f"predicted_{key}" not in ours.runs[0]:
            continue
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


def measure_ours(side: Side, args: argparse.Namespace, deadline: float) -> None:
    """With its profile at once, which then outlives whatever befalls the peer."""
    if not side.take_turn(args.steps, deadline):
        side.name += ", without a CUDA graph"
        side.settings["PARTITA_CUDA_GRAPHS"] = "0"
        if not side.take_turn(args.steps, deadline):
            return
    print(f"## {side.name}: the profile\n")
    print_prediction(side)
    if not side.metrics and (result := side.run("--profile", deadline)):
        print_kernels(result["profile"]["operators"])
        print_kernels(result["profile"]["kernels"][: args.kernels])


def race(name: str, folder: Path, args: argparse.Namespace) -> bool:
    job = (TINY if args.tiny else FULL)[name]
    deadline = time.monotonic() + args.seconds - REPORT_SECONDS
    ours = our_sides(name, job, folder, args, deadline)
    for side in ours:
        measure_ours(side, args, deadline)
    rounds = 1 if args.quick else args.rounds
    kept_for_rounds = 0.15 * args.seconds * (rounds > 1)
    tried = try_peers(name, job, folder, args, deadline - kept_for_rounds)
    peers, runners = ([side for side in sides if side.runs] for sides in (tried, ours))
    if not peers or not runners:
        print("There is no contest, as one side has no result.")
        return False
    best = fastest(peers)
    for side in [*runners, best] * (rounds - 1):
        if not side.take_turn(args.steps, deadline):
            break
    met = all([print_contest(job, side, best, peers) for side in runners])
    if untried := [side.name for side in tried if side.ran_out_of_time and not side.runs]:
        print(f"Time ran out for: {'; '.join(untried)}. So no target is shown to be met.")
    sound = all(side.runs and not side.failed for side in ours)
    sound &= not job.has_chats or losses_agree(runners[0], best)
    return sound and (args.quick or args.tiny or (met and not untried))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(FULL)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20, help="timed in each round")
    parser.add_argument("--kernels", type=int, default=15, help="how many of the slowest to list")
    parser.add_argument(
        "--modes", nargs="*", default=MODES, help="torch.compile's, after its default"
    )
    parser.add_argument("--quick", action="store_true", help="one round, one mode, and no verdict")
    parser.add_argument("--seconds", type=float, default=3600, help="the most for each job")
    parser.add_argument("--gpt2-onnx", metavar="FILE", help="an export of GPT-2 124M, to run too")
    parser.add_argument("--cluster", metavar="FILE", help="from partita calibrate")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    if not set(args.jobs) <= set(FULL) or min(args.rounds, args.steps) < 1:
        parser.error(f"the jobs are {', '.join(FULL)}, and the counts must be positive")
    met = True
    for name in args.jobs or FULL:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            met &= race(name, Path(folder), args)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
