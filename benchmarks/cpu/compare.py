"""partita against PyTorch on this machine's cores, in float32 with AdamW.

    ./dev peers python3 benchmarks/cpu/compare.py [JOB...]

Tries each way to run a job on each side, and then lets the two fastest take turns with each other
and with a large sgemm. docs/cpu.md has the method and the figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from jobs import JOBS, Job

PEER = [sys.executable, "-W", "ignore", str(Path(__file__).with_name("peer.py"))]
CORES = len(os.sched_getaffinity(0))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "partita"
BLAS = {"MKL": "", "OpenBLAS": f"{sys.prefix}/lib/libopenblas.so.0"}
# malloc keeps what is freed, as jemalloc would, so that no step clears new pages.
HOARDING = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={2**40}", "hugetlb=1")
)
# DDP is compiled too only if eager DDP comes this close to one eager process.
DDP_WITHIN_REACH = 1.15
SPIN_SECONDS = 0.25  # PyTorch's idle threads spin for 0.2 s, which would slow the next side.


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def peer_environment(blas: str, ranks: int, hoards: bool) -> dict[str, str]:
    # OPENBLAS_CORETYPE and its like would pin an older kernel.
    return {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")} | {
        "LD_PRELOAD": BLAS[blas],
        "OMP_NUM_THREADS": str(CORES // ranks),
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages, as partita's arena has.
        "GLIBC_TUNABLES": HOARDING * hoards,
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    }


@dataclass
class Side:
    """One way to run a job, with what was measured of it."""

    name: str
    ranks: int
    seconds: list[float] = field(default_factory=list)  # The median step of each round.
    peak_bytes: int = 0  # Of all its ranks together.

    def round(self, steps: int) -> None:
        raise NotImplementedError


class Served(Side):
    """Processes of PyTorch's that take steps when asked, as peer.py does."""

    def __init__(
        self, name: str, command: list[str], environment: dict[str, str], ranks: int
    ) -> None:
        super().__init__(name, ranks)
        self.processes = [
            subprocess.Popen(
                [*command, f"--ranks={ranks}", f"--rank={rank}"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        # The first step compiles, and in the second DDP rebuilds its buckets.
        self.facts = self.ask(2)[0]

    def ask(self, steps: int) -> list[dict[str, Any]]:
        for process in self.processes:
            print(steps, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self.processes if process.stdout]
        if not all(lines):
            self.close()
            sys.exit(f"PyTorch ({self.name}) failed")
        return [json.loads(line) for line in lines]

    def round(self, steps: int) -> None:
        answers = self.ask(steps)
        time.sleep(SPIN_SECONDS)
        self.seconds.append(median(answers[0]["seconds"]))
        self.peak_bytes = sum(answer["peak_bytes"] for answer in answers)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


class Peer(Served):
    def __init__(
        self, job: str, blas: str, folder: Path, ranks: int = 1, way: str = "eager"
    ) -> None:
        """`way` is "eager", "compiled", or "thrifty": eager, with malloc as it comes."""
        super().__init__(
            f"{way}{', DDP' if ranks > 1 else ''}, {blas}",
            [
                *PEER,
                job,
                f"--meeting={folder / f'{job}-{way}'}",
                *["--compile"] * (way == "compiled"),
            ],
            peer_environment(blas, ranks, hoards=way != "thrifty"),
            ranks,
        )
        self.flops: float = self.facts.get("flops", 0)


def launcher(ranks: int) -> list[str]:
    return f"mpirun --allow-run-as-root --bind-to none -np {ranks}".split() * (ranks > 1)


class Partita(Side):
    def __init__(self, job: Job, model: Path, ranks: int) -> None:
        super().__init__(f"{ranks} rank{'s' * (ranks > 1)}", ranks)
        self.command = [*launcher(ranks), "partita", "bench", str(model), f"--batch={job.batch}"]
        self.command += [f"--seq={job.seq}", "--dropout=0"] * bool(job.config)
        self.command += ["--device=cpu", f"--threads={CORES // ranks}", "--json"]

    def round(self, steps: int) -> None:
        done = subprocess.run([*self.command, f"--steps={steps}"], capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        result = json.loads(done.stdout)
        self.seconds.append(result["step_seconds"])
        self.peak_bytes = self.ranks * result["peak_bytes"]


def try_out[T: Side](side: T, steps: int) -> T:
    side.round(steps)
    say(f"  {side.name:26} {1e3 * side.seconds[0]:8.1f} ms {side.peak_bytes / 2**20:6.0f} MiB")
    return side


def contest(title: str, ours: Side, theirs: Side, sgemm: Peer, steps: int, rounds: int) -> str:
    """The start of a table row. It leaves each side with only these rounds' times."""
    for side in (ours, theirs, sgemm):
        side.seconds.clear()
    for _ in range(rounds):
        ours.round(steps)
        theirs.round(steps)
        sgemm.round(1)
    ratios = [b / a for a, b in zip(ours.seconds, theirs.seconds, strict=True)]
    return (
        f"| {title} | {1e3 * median(ours.seconds):.4g} ({ours.name}) "
        f"| {1e3 * median(theirs.seconds):.4g} ({theirs.name}) "
        f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
    )


def first_time(side: Side) -> float:
    return side.seconds[0]


def try_peers(name: str, blas: str, folder: Path, stack: ExitStack) -> list[Peer]:
    def start(ranks: int, way: str) -> Peer:
        peer = stack.enter_context(closing(Peer(name, blas, folder, ranks, way)))
        return try_out(peer, JOBS[name].steps)

    thrifty = stack.enter_context(closing(Peer(name, blas, folder, way="thrifty")))
    peers = [try_out(thrifty, 1), start(1, "eager"), start(1, "compiled")]
    if CORES > 1:
        peers.append(start(2, "eager"))
        if name == "mlp" or first_time(peers[-1]) < DDP_WITHIN_REACH * first_time(peers[1]):
            peers.append(start(2, "compiled"))
    return peers


def compare(name: str, blas: str, sgemm: Peer, folder: Path, rounds: int) -> None:
    job = JOBS[name]
    say(job.title)
    model = folder / ("config.json" if job.config else "model.onnx")
    model.write_text(json.dumps(job.config))
    flops = json.loads(subprocess.check_output([*PEER, name, f"--describe={model}"]))["flops"]
    ours = [try_out(Partita(job, model, ranks), job.steps) for ranks in (1, 2) if ranks <= CORES]
    with ExitStack() as stack:
        theirs = try_peers(name, blas, folder, stack)
        rows = [(job.title, ours, theirs)]
        if name == "mlp" and CORES > 1:
            rows.append(("the same on 2 ranks", ours[1:], [p for p in theirs if p.ranks == 2]))
        finals = [
            (title, min(a, key=first_time), min(b, key=first_time), min(p.peak_bytes for p in b))
            for title, a, b in rows
        ]
        for title, mine, other, peer_bytes in finals:
            row = contest(title, mine, other, sgemm, job.steps, rounds)
            rate = sgemm.flops / median(sgemm.seconds)
            shares = [f"{flops / median(side.seconds) / rate:.0%}" for side in (mine, other)]
            print(
                f"{row}| {rate / 1e9:.0f} | {', '.join(shares)} "
                f"| {mine.peak_bytes / 2**20:.0f}, {peer_bytes / 2**20:.0f} |",
                flush=True,
            )


def time_sgemm(folder: Path, stack: ExitStack) -> tuple[str, Peer]:
    """The faster BLAS, and its sgemm."""
    say(f"sgemm on {CORES} cores")
    libraries = {
        blas: try_out(stack.enter_context(closing(Peer("sgemm", blas, folder))), 3) for blas in BLAS
    }
    return min(libraries.items(), key=lambda item: first_time(item[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=list(JOBS), help="all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--blas", choices=list(BLAS), help="by default, the faster at sgemm")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        fastest, sgemm = time_sgemm(folder, stack)
        print(
            "| job | partita, ms | PyTorch's best, ms | times as fast | sgemm, GFLOP/s "
            "| share of sgemm: partita, PyTorch | peak MiB: partita, PyTorch's least |"
        )
        print("| --- " * 7 + "|", flush=True)
        for job in args.jobs or JOBS:
            compare(job, args.blas or fastest, sgemm, folder, args.rounds)


if __name__ == "__main__":
    main()
