"""Trains a small routed model on 4 ranks, with balancing and without, and plots loss and load.

./dev peers python3 examples/experts/experts.py experts.png
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from matplotlib import pyplot  # type: ignore[import-not-found]

HERE = Path(__file__).resolve().parent
RUNS = {
    "no balancing": [],
    "--balance-loss 0.01": ["--balance-loss", "0.01"],
    "--balance-bias 0.01": ["--balance-bias", "0.01"],
}
STEPS = 300
SMOOTHED = 20  # Steps in each point of a curve, and in each figure of the table.
Metrics = list[dict[str, float]]


def train(work: Path, flags: list[str]) -> Metrics:
    """Each rank holds 4 of the 16 experts, and the tokens travel to them."""
    command = [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 4),
        *("partita", "train", HERE / "config.json", "--device", "cpu", "--seq", 64, "--batch", 32),
        *("--strategy", "grid:dp=4,ep=4", "--steps", STEPS, "--clip", 1),
        *("--lr", 6e-3, "--lr-schedule", "cosine", "--warmup", 20),
        *("--data", work / "train.txt", "--eval-data", work / "test.txt"),
        *("--metrics", work / "metrics.jsonl", *flags),
    ]
    subprocess.run([str(word) for word in command], check=True)
    lines = [json.loads(line) for line in (work / "metrics.jsonl").read_text().splitlines()]
    return [{**line, "cross_entropy": line["loss"] - line["balance_loss"]} for line in lines]


def curve(metrics: Metrics, key: str) -> list[float]:
    starts = range(0, len(metrics), SMOOTHED)
    return [fmean(line[key] for line in metrics[start : start + SMOOTHED]) for start in starts]


def plot(results: dict[str, Metrics], image: Path) -> None:
    figure, (loss, load) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    steps = range(SMOOTHED, STEPS + 1, SMOOTHED)
    for number, (name, metrics) in enumerate(results.items()):
        loss.plot(steps, curve(metrics, "cross_entropy"), color=f"C{number}", label=name)
        load.plot(steps, curve(metrics, "fullest_expert"), color=f"C{number}")
        load.plot(steps, curve(metrics, "emptiest_expert"), color=f"C{number}", linestyle="--")
    load.axhline(1, color="0.7", linewidth=0.8)
    loss.set(title="Cross-entropy", xlabel="step", ylabel="nats a byte")
    load.set(title="Fullest and emptiest expert", xlabel="step", ylabel="times the even share")
    loss.legend(frameon=False)
    figure.savefig(image, dpi=90, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path, help="the PNG file to write")
    image = parser.parse_args().image
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([sys.executable, HERE.parent / "demo/text.py", "prepare", work], check=True)
        results = {name: train(Path(work), flags) for name, flags in RUNS.items()}
    plot(results, image)

    print(f"\n{'':22}held-out loss  fullest  emptiest  rounds")
    for name, metrics in results.items():
        fullest, emptiest, rounds = (
            curve(metrics, key)[-1] for key in ("fullest_expert", "emptiest_expert", "rounds")
        )
        print(
            f"{name:22}{metrics[-1]['eval_loss']:13.3f}{fullest:9.2f}{emptiest:10.2f}{rounds:8.1f}"
        )
    unbalanced, *balanced = (curve(metrics, "fullest_expert")[-1] for metrics in results.values())
    if not max(balanced) < unbalanced:
        sys.exit("Balancing did not relieve the fullest expert.")


if __name__ == "__main__":
    main()
