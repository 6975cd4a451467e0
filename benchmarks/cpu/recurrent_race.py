"""partita against transformers on this machine's cores, on a small Qwen3-Next and a small Mamba-2.

    ./dev peers python3 benchmarks/cpu/recurrent_race.py [qwen3_next] [mamba2]

Converts each model, and then races as routed_race.py does. Its status is 1 if a target is missed.
docs/cpu.md has the method and the figures.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from jobs import ROOT
from routed_race import VOCABULARY, Race, parse_arguments, race, write_job

BATCH, SEQ, TARGET = 2, 1024, 1.5
BLAS = "MKL"  # With OpenBLAS preloaded, PyTorch crashes in these layers' batched products.
# The layers' proportions and the widths of their heads and states are those of the released models.
RACES = {
    "qwen3_next": Race(
        {
            "model_type": "qwen3_next",
            "vocab_size": VOCABULARY,
            "hidden_size": 512,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
        BATCH,
        SEQ,
        TARGET,
    ),
    "mamba2": Race(
        {
            "model_type": "mamba2",
            "vocab_size": VOCABULARY,
            "hidden_size": 512,
            "num_hidden_layers": 4,
            "num_heads": 16,
            "n_groups": 1,
        },
        BATCH,
        SEQ,
        TARGET,
        experts=("eager",),
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(RACES), help="by default, both")
    args = parse_arguments(parser)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    met = []
    for name in args.models or RACES:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            model, data = write_job(RACES[name], Path(folder), args.steps)
            command = [sys.executable, "-m", "partita", "convert", model]
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            print(f"{name}:")
            met.append(race(RACES[name], BLAS, model, data, args, stack))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
