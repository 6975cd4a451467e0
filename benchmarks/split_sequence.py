"""The time that each CPU rank spends in attention, where they split one long row.

    ./dev run python3 benchmarks/split_sequence.py [--ranks 2] [--seq 8192]

Fails if the slowest rank takes over 10% longer than the fastest. Each rank needs an idle core.
docs/long-sequences.md has the figure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

LIMIT = 1.1
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}


def attention_seconds(ranks: int, seq: int) -> list[float]:
    """For each rank, in attention's kernels and their gradients, over one step."""
    with tempfile.TemporaryDirectory() as folder:
        model, trace = Path(folder, "config.json"), Path(folder, "trace.json")
        model.write_text(json.dumps(CONFIG | {"max_position_embeddings": seq}))
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)]
        command += ["partita", "bench", str(model), "--device=cpu", "--threads=1", "--batch=1"]
        command += [f"--seq={seq}", f"--strategy=grid:cp={ranks}", "--steps=1", f"--trace={trace}"]
        run = subprocess.run(command, check=False, capture_output=True, text=True)
        if run.returncode != 0:
            sys.exit(run.stderr)
        events = json.loads(trace.read_text())["traceEvents"]
    seconds = [0.0] * ranks
    for event in events:
        if event["ph"] == "X" and event["name"].startswith("Attention"):
            seconds[event["pid"] - 1] += event["dur"] / 1e6
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seq", type=int, default=8192)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    runs = [attention_seconds(args.ranks, args.seq) for _ in range(args.runs)]
    seconds = [median(of_rank) for of_rank in zip(*runs, strict=True)]
    for rank, own in enumerate(seconds):
        print(f"rank {rank}: {own:.3f} s in attention")
    ratio = max(seconds) / min(seconds)
    print(f"the slowest takes {ratio:.3f} times as long as the fastest; the limit is {LIMIT}")
    return 0 if ratio <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
