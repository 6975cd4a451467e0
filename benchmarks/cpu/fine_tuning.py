"""partita against TRL's SFTTrainer on this machine's cores, on the same packed chats.

    ./dev peers python3 benchmarks/cpu/fine_tuning.py [full] [lora]

Tries each way to run a job on each side, and then lets the fastest take turns. Its status is 1 if
a target is missed. docs/chats.md has the method and the figures.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from compare import (
    BLAS,
    CORES,
    Served,
    Side,
    first_time,
    launcher,
    peer_environment,
    say,
    time_sgemm,
    try_out,
)
from huggingface_hub import snapshot_download
from jobs import ROOT
from safetensors.numpy import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("trl_peer.py"))]
SEQ, CHATS, RATE = 512, 200, 2e-5
LORA_RANKS = {"full": 0, "lora": 16}
EAGER_TARGET, BEST_TARGET = 2.0, 1.4
LOSS_TOLERANCE = 1e-4  # Relative, between the two sides' first losses.


@dataclass(frozen=True)
class Way:
    flags: tuple[str, ...] = ()
    ranks: int = 1
    is_tuned: bool = True  # With the faster BLAS, and a malloc that keeps what is freed.


WAYS = {
    "stock": Way(("--checkpointing",), is_tuned=False),
    "eager": Way(),
    "ddp": Way(ranks=2),
    "layers": Way(("--compile=layers",)),
    "compiled": Way(("--compile=model",)),
}
EAGER_WAYS = ("stock", "eager")


def write_chats(path: Path) -> None:
    """Python's own manual, cut into 1 or 2 exchanges in which the reply is the longer turn."""
    rng = random.Random(0)
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]

    def turn(role: str, least: int, most: int) -> dict[str, str]:
        start = rng.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start : start + rng.randint(least, most)])}

    with path.open("w") as file:
        for _ in range(CHATS):
            pairs = [
                (turn("user", 5, 50), turn("assistant", 20, 130)) for _ in range(rng.randint(1, 2))
            ]
            print(json.dumps({"messages": [each for pair in pairs for each in pair]}), file=file)


def write_rows(data: Path, args: argparse.Namespace) -> float:
    """Keeps the rows of one round. Gives the real tokens of a step."""
    chats = args.chats or data.with_name("chats.jsonl")
    if not args.chats:
        write_chats(chats)
    command = [sys.executable, "-m", "partita", "prepare", str(chats), f"--model={args.model}"]
    command += [f"--seq={SEQ}", "--overlong=drop", f"--output={data}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    rows = {name: x[: args.batch * args.steps].copy() for name, x in load_file(data).items()}
    if len(rows["labels"]) < args.batch * args.steps:
        sys.exit(f"{chats} fills too few rows for a round")
    save_file(rows, data)
    taught = rows["labels"] >= 0
    real = sum(int(np.flatnonzero(row)[-1]) + 2 for row in taught)
    say(f"The rows are {real / taught.size:.1%} full, of which {taught.sum() / real:.0%} is taught")
    return float(real / args.steps)


class Partita(Side):
    def __init__(self, model: str, data: Path, flags: list[str], ranks: int) -> None:
        super().__init__(f"{ranks} rank{'s' * (ranks > 1)}", ranks)
        self.metrics, self.first_loss = data.with_name("metrics.jsonl"), 0.0
        self.command = [*launcher(ranks), "partita", "train", model, f"--data={data}", *flags]
        self.command += ["--no-shuffle", "--epochs=2", "--clip=1", "--weight-decay=0"]  # As TRL.
        self.command += ["--device=cpu", f"--threads={CORES // ranks}", f"--metrics={self.metrics}"]

    def round(self, steps: int) -> None:
        """One more step comes first, to warm up."""
        command = [*self.command, f"--steps={steps + 1}"]
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            log.seek(0)
            if process.returncode != 0:
                sys.exit(log.read())
        first, *rest = map(json.loads, self.metrics.read_text().splitlines())
        self.first_loss = first["loss"]
        self.seconds.append(median(step["seconds"] for step in rest))
        self.peak_bytes = self.ranks * 1024 * usage.ru_maxrss  # That is the fullest process's.


def start_trl(name: str, blas: str, model: str, data: Path, flags: list[str]) -> Served:
    way = WAYS[name]
    meeting = Path(tempfile.mkdtemp(dir=data.parent), "meeting")
    command = [*TRL, model, str(data), *flags, *way.flags, f"--meeting={meeting}"]
    environment = peer_environment(blas if way.is_tuned else "MKL", way.ranks, way.is_tuned)
    return Served(name, command, environment, way.ranks)


def row_of(job: str, who: str, side: Side, tokens: float, *more: str) -> str:
    seconds = median(side.seconds)
    cells = [job, f"{who}, {side.name}", f"{seconds:.2f}", f"{tokens / seconds:.0f}"]
    return f"| {' | '.join([*cells, f'{side.peak_bytes / 2**20:.0f}', *more])} |"


def race(job: str, blas: str, data: Path, tokens: float, args: argparse.Namespace) -> bool:
    say(job)
    flags = [f"--batch={args.batch}", f"--lr={RATE}"]
    flags += [f"--lora={LORA_RANKS[job]}"] * bool(LORA_RANKS[job])
    mine = [try_out(Partita(args.model, data, flags, ranks), args.steps) for ranks in args.ranks]
    ours = min(mine, key=first_time)
    with ExitStack() as stack:
        tried: list[Served] = []
        rivals: dict[float, Served] = {}
        for name in args.ways:
            side = stack.enter_context(closing(start_trl(name, blas, args.model, data, flags)))
            tried.append(try_out(side, args.steps))
            if abs(side.facts["first_loss"] / ours.first_loss - 1) > LOSS_TOLERANCE:
                sys.exit(f"TRL's first loss is {side.facts['first_loss']}, not {ours.first_loss}")
            for target in [EAGER_TARGET] * (name in EAGER_WAYS) + [BEST_TARGET]:
                rivals[target] = min(rivals.get(target, side), side, key=first_time)
            for beaten in (each for each in tried if each not in rivals.values()):
                beaten.close()  # Its memory is needed.
        finalists = [ours, *(side for side in tried if side in rivals.values())]
        if args.rounds:
            for finalist in finalists:
                finalist.seconds.clear()
        for finalist in finalists * args.rounds:
            finalist.round(args.steps)
    met = ours.peak_bytes < min(side.peak_bytes for side in tried)
    print(row_of(job, "partita", ours, tokens, "", f"least memory, {'met' if met else 'MISSED'}"))
    for side in tried:
        ratios = [median(side.seconds) / median(ours.seconds)]
        if side in finalists:
            ratios = [b / a for a, b in zip(ours.seconds, side.seconds, strict=True)]
        ratio = median(ratios)
        targets = [target for target, rival in rivals.items() if rival is side]
        verdicts = "; ".join(f"{t}, {'met' if ratio >= t else 'MISSED'}" for t in targets)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
        print(row_of(job, "TRL", side, tokens, f"{ratio:.2f}{spread}", verdicts), flush=True)
        met &= all(ratio >= target for target in targets)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", choices=list(LORA_RANKS), help="both by default")
    add("--ways", nargs="+", choices=list(WAYS), default=list(WAYS), help="TRL's; all by default")
    add("--ranks", nargs="+", type=int, default=[1, 2], help="partita's; 1 and 2 by default")
    add("--rounds", type=int, default=3, help="with 0, the tries alone are the result")
    add("--steps", type=int, default=3, help="timed in each try and each round")
    add("--batch", type=int, default=2, help=f"rows of {SEQ} tokens")
    add("--blas", choices=list(BLAS), help="by default, the faster at sgemm")
    add("--model", metavar="FOLDER", help=f"by default, {MODEL} is downloaded")
    add("--chats", type=Path, metavar="FILE", help="by default, they are made from a seed")
    args = parser.parse_args()
    if args.batch % 2 or min(args.batch, args.steps, args.rounds + 1) < 1:
        parser.error("the batch must be even, and the counts positive")
    if not all(1 <= ranks <= CORES for ranks in [*args.ranks, *(WAYS[w].ranks for w in args.ways)]):
        parser.error(f"each rank needs one of the {CORES} cores; see --ranks and --ways")
    wanted = ["*config.json", "tokenizer.json", "model.safetensors"]
    args.model = args.model or snapshot_download(MODEL, allow_patterns=wanted)
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            blas = args.blas or time_sgemm(Path(folder), stack)[0]
        data = Path(folder, "chats.safetensors")
        tokens = write_rows(data, args)
        print("| job | side | step, s | real tokens/s | peak MiB | times as fast | target |")
        print("| --- " * 7 + "|", flush=True)
        met = [race(job, blas, data, tokens, args) for job in args.jobs or LORA_RANKS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
