"""partita against transformers on this machine's cores, on a small Qwen3-MoE.

    ./dev peers python3 benchmarks/cpu/routed_race.py

Tries each way to run the job on each side, and then lets the fastest take turns. Its status is 1 if
the target is missed. docs/cpu.md has the method and the figures.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from compare import BLAS, CORES, Served, first_time, peer_environment, time_sgemm, try_out
from fine_tuning import LOSS_TOLERANCE, Partita
from safetensors.numpy import save_file

PEER = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("routed_peer.py"))]
VOCABULARY = 4096
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
}


@dataclass(frozen=True)
class Race:
    config: dict[str, object]
    batch: int
    seq: int
    target: float  # Times as fast.
    experts: tuple[str, ...] = ("grouped_mm", "eager")  # transformers' ways to run them.

    @property
    def flags(self) -> list[str]:
        return [f"--batch={self.batch}", "--lr=2e-5"]


ROUTED = Race(CONFIG, batch=4, seq=512, target=1.3)


def write_job(job: Race, folder: Path, steps: int) -> tuple[str, Path]:
    """The model's folder, and a file with the tokens of one round."""
    model, data = folder / "model", folder / "tokens.safetensors"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(job.config))
    subprocess.run([*PEER, str(model)], check=True)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(job.batch * (steps + 1), job.seq))
    save_file({"input_ids": ids}, data)
    return str(model), data


def start_peer(
    job: Race, experts: str, blas: str, is_tuned: bool, model: str, data: Path
) -> Served:
    """An untuned one has malloc as it comes, which holds less."""
    command = [*PEER, model, str(data), *job.flags, f"--experts={experts}"]
    name = experts + ", default malloc" * (not is_tuned)
    return Served(name, command, peer_environment(blas, 1, is_tuned), 1)


def race(
    job: Race, blas: str, model: str, data: Path, args: argparse.Namespace, stack: ExitStack
) -> bool:
    mine = [Partita(model, data, job.flags, ranks) for ranks in (1, 2) if ranks <= CORES]
    ours = min((try_out(side, args.steps) for side in mine), key=first_time)
    tried = []
    for experts in job.experts:
        for is_tuned in (True, False):
            side = stack.enter_context(
                closing(start_peer(job, experts, blas, is_tuned, model, data))
            )
            tried.append(try_out(side, args.steps))
            loss = side.facts["first_loss"]
            if abs(loss / ours.first_loss - 1) > LOSS_TOLERANCE:
                sys.exit(f"transformers' first loss is {loss}, not {ours.first_loss}")
    theirs, their_bytes = min(tried, key=first_time), min(side.peak_bytes for side in tried)
    for finalist in (ours, theirs):
        finalist.seconds.clear()
    for finalist in (ours, theirs) * args.rounds:
        finalist.round(args.steps)
    ratios = [b / a for a, b in zip(ours.seconds, theirs.seconds, strict=True)]
    met = median(ratios) >= job.target and ours.peak_bytes < their_bytes
    print(
        "| partita, ms | transformers' best, ms | times as fast | partita's peak, MiB "
        "| transformers' lowest peak, MiB | target |"
    )
    print("| --- " * 6 + "|")
    print(
        f"| {1e3 * median(ours.seconds):.0f} ({ours.name}) "
        f"| {1e3 * median(theirs.seconds):.0f} ({theirs.name}, {blas}) "
        f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {ours.peak_bytes / 2**20:.0f} | {their_bytes / 2**20:.0f} "
        f"| {'met' if met else 'MISSED'} |"
    )
    return met


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed in each try and each round")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("the counts must be positive")
    return args


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blas", choices=list(BLAS), help="by default, the faster at sgemm")
    args = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        blas = args.blas or time_sgemm(Path(name), stack)[0]
        model, data = write_job(ROUTED, Path(name), args.steps)
        return 0 if race(ROUTED, blas, model, data, args, stack) else 1


if __name__ == "__main__":
    sys.exit(main())
