"""Does the planner pick well? Five models under ten plans each, on two CPU ranks and two links.

    ./dev run python3 benchmarks/plan_choice/compare_plans.py -o results.json

It calibrates each link, and then predicts and measures every plan. Fails if a target is missed.
docs/calibration.md has the method.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# The file, the memory limit of a rank, the batch, and any sequence length.
MODELS = {
    "wide MLP": ["wide_mlp.onnxtxt", "1GB", "128"],
    "transformer": ["gpt2.json", "1GB", "8", "64"],
    "convolutions": ["convolutions.onnxtxt", "1GB", "32"],
    "embeddings": ["embeddings.onnxtxt", "1GB", "512"],
    "tight memory": ["llama.json", "38MB", "4", "128"],
}
LINKS = {"shared memory": ["mpirun"], "1 Gbit/s": [str(HERE / "slow_link.sh"), "1gbit"]}

MOST_MEDIAN_ERROR = 0.10
MOST_BEHIND_FASTEST = 0.05
LEAST_GAIN_OVER_DATA = 1.3
LEAST_MODELS_THAT_GAIN = 2


@dataclass
class Result:
    link: str
    model: str
    plan: str
    fits: bool
    stages: int
    microbatches: int
    predicted: float
    measured: float
    steps: int


def launch(link: str, command: list[str]) -> str:
    """Runs the command as two ranks, each on a core of its own, and returns what it prints."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    arguments = [*LINKS[link], "--allow-run-as-root", "--bind-to", "none"]
    arguments += ["-np", "1", "taskset", "-c", str(first), *command, ":"]
    arguments += ["-np", "1", "taskset", "-c", str(second), *command]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(link: str, models: list[str], rounds: int, cluster: Path) -> list[Result]:
    calibrate = [str(shutil.which("partita")), "calibrate", "--device", "cpu", "--threads", "1"]
    print(launch(link, [*calibrate, "-o", str(cluster)]), file=sys.stderr)
    program = (ROOT / "bazel-bin/benchmarks/plan_choice/measure").resolve()
    results = []
    for model in models:
        print(f"{model} over {link}", file=sys.stderr, flush=True)
        file, *job = MODELS[model]
        command = [str(program), str(cluster), str(rounds), str(HERE / "models" / file), *job]
        lines = launch(link, command).splitlines()
        results += [Result(link, model, **json.loads(line)) for line in lines]
    return results


def median_error(results: list[Result]) -> float:
    return statistics.median(abs(result.predicted / result.measured - 1) for result in results)


def report(results: list[Result]) -> bool:
    """Prints a table, and returns whether the targets hold."""
    print("| link | model | median error | `auto` | behind the fastest | against `data` |")
    print(f"|{' --- |' * 6}")
    most_behind = 0.0
    gaining = set()
    for (link, model), group in groupby(results, lambda result: (result.link, result.model)):
        plans = {result.plan: result for result in group}
        auto, data = plans["auto"], plans["data"]
        fastest = min((plan for plan in plans.values() if plan.fits), key=lambda p: p.measured)
        behind = auto.measured / fastest.measured - 1
        gain = data.measured / auto.measured
        most_behind = max(most_behind, behind)
        if gain >= LEAST_GAIN_OVER_DATA:
            gaining.add(model)
        place = "is the fastest" if fastest is auto else f"{behind:.1%} ({fastest.plan})"
        print(
            f"| {link} | {model} | {median_error(list(plans.values())):.1%} "
            f"| {auto.measured * 1e3:.1f} ms | {place} "
            f"| {gain:.2f}x{'' if data.fits else ', which does not fit'} |"
        )
    error = median_error(results)
    print(f"\nmedian error over {len(results)} plans: {error:.1%}")
    print(f"auto is at most {most_behind:.1%} behind the fastest plan that fits")
    print(f"auto is {LEAST_GAIN_OVER_DATA} times as fast as data on {len(gaining)} models")
    return (
        error <= MOST_MEDIAN_ERROR
        and most_behind <= MOST_BEHIND_FASTEST
        and len(gaining) >= LEAST_MODELS_THAT_GAIN
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, help="a JSON file for every plan's times")
    parser.add_argument("--rounds", type=int, default=6, help="turns that each plan takes")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    subprocess.run([ROOT / "dev", "bazel", "build", "//benchmarks/plan_choice:measure"], check=True)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for link in args.links:
            results += measure(link, args.models, args.rounds, Path(folder, "cluster.textproto"))
    if args.output:
        args.output.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
