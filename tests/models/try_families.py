"""Holds partita to PyTorch on the models that export_families.py wrote, on 4 ranks.

Usage: python try_families.py FOLDER [FAMILY ...]

Needs numpy and safetensors, with partita and mpirun on PATH.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

LOSS_TOLERANCE, UPDATE_TOLERANCE = 1e-4, 1e-2
# Of the largest update. Float32 weights cannot show one much smaller.
UPDATE_FLOOR = 1e-2
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "4"]


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = json.loads((folder / "job.json").read_text())

    def partita(self, command: str, *flags: str) -> dict[str, Any]:
        model, data = self.folder / "model.onnx", self.folder / "data.safetensors"
        line = [*MPIRUN, "partita", command, str(model), "--data", str(data), "--json"]
        done = subprocess.run(
            [*line, *self.job["flags"], *flags], capture_output=True, text=True, check=False
        )
        if not done.stdout:
            raise RuntimeError(f"partita {command} failed:\n{done.stderr}")
        result: dict[str, Any] = json.loads(done.stdout)
        return result

    def check(self) -> str:
        report = self.partita("check")
        if not report["passed"] or any("skipped" in plan for plan in report["configurations"]):
            raise RuntimeError(json.dumps(report, indent=1))
        return f"check {max(plan['worst']['error'] for plan in report['configurations']):.0e}"

    def evaluate(self) -> str:
        error = abs(self.partita("eval")["loss"] / self.job["evaluation"] - 1)
        return within("eval", error, LOSS_TOLERANCE)

    def train(self, label: str, *flags: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            metrics, weights = Path(scratch, "metrics"), Path(scratch, "weights.safetensors")
            self.partita(
                "train",
                *("--no-shuffle", "--dropout", "0", "--lr", str(self.job["rate"])),
                *("--metrics", str(metrics), "--save", str(weights), *flags),
            )
            losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
            loss_error = np.abs(np.divide(losses, self.job["losses"]) - 1).max()
            return ", ".join(
                [
                    within(f"{label} loss", loss_error, LOSS_TOLERANCE),
                    within("update", self.update_error(weights), UPDATE_TOLERANCE),
                ]
            )

    def update_error(self, weights: Path) -> float:
        """The worst tensor's distance from PyTorch's, over how far training moved it."""
        start, end = (load_file(self.folder / f"{when}.safetensors") for when in ("start", "end"))
        saved = load_file(weights)
        moved = {name: float(np.linalg.norm(end[name] - start[name])) for name in saved}
        floor = UPDATE_FLOOR * max(moved.values())
        return max(
            float(np.linalg.norm(saved[name] - end[name])) / max(moved[name], floor)
            for name in saved
        )

    def run(self) -> list[str]:
        # Micro-batches would change the result of a model whose rows are coupled.
        microbatches = "1" if self.job["couples_rows"] else "4"
        return [
            self.check(),
            self.train("searched"),
            self.train("pipelined", "--stages", "2", "--microbatches", microbatches),
            self.evaluate(),
        ]


def within(what: str, error: float, tolerance: float) -> str:
    if not error <= tolerance:
        raise RuntimeError(f"{what} is off by {error:.1e}, over {tolerance:g}")
    return f"{what} {error:.0e}"


def main() -> int:
    root = Path(sys.argv[1])
    failures = 0
    for name in sys.argv[2:] or sorted(folder.name for folder in root.iterdir()):
        try:
            print(f"{name}: {'; '.join(Trial(root / name).run())}", flush=True)
        except RuntimeError as error:
            failures += 1
            print(f"{name} FAILED: {error}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
