"""Trains Llama 3 8B on one GPU with its optimizer on the host, and holds it to its prediction.

It needs a card of 80 GB, and 110 GB of free memory on the host.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from workloads import ROOT

MOST_ERROR = 0.1
JOB = "--precision bf16 --offload optimizer --json"
FULL = "--device cuda --batch 8 --seq 4096"
TINY = "--device cpu --batch 2 --seq 16 --threads 1"
TINY_SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def bench(config: dict[str, Any], flags: list[str]) -> tuple[dict[str, float], str]:
    """Gives its result, and what it said."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(config))
        done = subprocess.run(
            ["partita", "bench", model, *flags], capture_output=True, text=True, check=False
        )
    print(done.stderr, end="", flush=True)
    if done.returncode != 0:
        sys.exit(f"partita bench {' '.join(flags)} ended with status {done.returncode}")
    return json.loads(done.stdout), done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try a small model on the CPU")
    parser.add_argument("--cluster", help="a file from `partita calibrate`, in place of the preset")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    config = json.loads((ROOT / "configs/models/llama3-8b/config.json").read_text())
    flags = f"{JOB} {TINY if args.tiny else FULL} --steps {args.steps}".split()
    flags += [f"--cluster={args.cluster}"] * bool(args.cluster)
    result, said = bench(config | TINY_SIZES if args.tiny else config, flags)
    if "\n  host  " not in said:
        sys.exit("the plan keeps nothing on the host")

    measured, predicted = result["step_seconds"], result["predicted_step_seconds"]
    error = predicted / measured - 1
    print(
        f"A step took {measured:.4g} s, and the prediction of {predicted:.4g} s is {error:+.1%} "
        f"off. The device held {result['peak_bytes'] / 1e9:.3g} GB, of "
        f"{result['predicted_peak_bytes'] / 1e9:.3g} GB predicted."
    )
    if args.tiny:
        print("So short a step on a CPU is not held to its prediction.")
    elif abs(error) > MOST_ERROR:
        sys.exit(f"that is more than {MOST_ERROR:.0%}")


if __name__ == "__main__":
    main()
