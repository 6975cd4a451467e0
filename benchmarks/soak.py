"""Kills ranks at random moments, saves included, and compares the end with an unbroken run's.

    ./dev run python3 benchmarks/soak.py [--kills N] [--steps N]

It then checks that resident memory stays flat over a long run.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 256}
LAUNCHER = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
SAVING = ["--checkpoint", "saved", "--checkpoint-every", "1", "--resume"]
METRICS = Path("metrics.jsonl")
MOST_GROWTH_BYTES = 1 << 20


def start(*flags: str) -> subprocess.Popen[bytes]:
    job = ["config.json", "--data", "text.txt", "--batch", "4", "--seq", "8", "--device", "cpu"]
    job += ["--weights", "random", "--strategy", "fsdp", "--warmup", "20"]
    job += ["--metrics", str(METRICS)]
    with Path("log").open("w") as log:
        return subprocess.Popen(
            [*LAUNCHER, "partita", "train", *job, *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def require(condition: bool, fault: str) -> None:
    if not condition:
        sys.exit(f"{fault}\n{Path('log').read_text()}")


def steps_logged() -> int:
    return METRICS.read_bytes().count(b"\n") if METRICS.exists() else 0


def wait_for_step(job: subprocess.Popen[bytes], step: int, pause: float) -> None:
    while steps_logged() < step:
        require(job.poll() is None, "the job ended early")
        time.sleep(pause)


def ranks_of(job: subprocess.Popen[bytes]) -> list[int]:
    lists = Path(f"/proc/{job.pid}/task").glob("*/children")
    return [int(pid) for children in lists for pid in children.read_text().split()]


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def survives_kills(kills: int) -> None:
    chance = random.Random(0)
    in_saves = 0
    for _ in range(kills):
        next_step = steps_logged() + 2
        job = start(*SAVING, "--steps", "100000000")
        wait_for_step(job, next_step, 0.005)
        time.sleep(chance.uniform(0, 0.03))
        ranks = ranks_of(job)
        os.kill(chance.choice(ranks), signal.SIGKILL)
        require(job.wait(30) != 0, "the job lost a rank and reported success")
        require("damaged" not in Path("log").read_text(), "a kill damaged a checkpoint")
        in_saves += any(Path("saved").glob(".draft-*"))
    steps = ["--steps", str(steps_logged() + 5)]
    resumed, unbroken = "resumed.safetensors", "unbroken.safetensors"
    require(start(*SAVING, *steps, "--save", resumed).wait() == 0, "the last resume failed")
    require(start(*steps, "--save", unbroken).wait() == 0, "the unbroken run failed")
    require(Path(resumed).read_bytes() == Path(unbroken).read_bytes(), "the weights differ")
    print(f"{kills} kills, {in_saves} of them in a save, in {steps[1]} steps: the same weights")


def memory_is_flat(steps: int) -> None:
    METRICS.unlink(missing_ok=True)
    job = start("--checkpoint", "long", "--checkpoint-every", "100", "--steps", "100000000")
    sizes = []
    for step in (steps // 10, steps):
        wait_for_step(job, step, 0.5)
        sizes.append(max(map(resident_bytes, ranks_of(job))))
    job.send_signal(signal.SIGUSR1)
    require(job.wait(30) == 0, "SIGUSR1 did not end the job well")
    print(
        f"resident: {sizes[0] / 1e6:.1f} MB early on, {sizes[1] / 1e6:.1f} MB after {steps} steps"
    )
    require(sizes[1] - sizes[0] <= MOST_GROWTH_BYTES, "memory grew")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(__file__).read_text()
        os.chdir(folder)
        Path("config.json").write_text(json.dumps(CONFIG))
        Path("text.txt").write_text(text)
        survives_kills(args.kills)
        memory_is_flat(args.steps)


if __name__ == "__main__":
    main()
