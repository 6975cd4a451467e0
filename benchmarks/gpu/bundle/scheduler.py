"""Runs waves of stages within time limits, and reports on them. It knows nothing of GPUs."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

OK, SKIPPED, FAILED, NOT_RUN = "ok", "SKIPPED", "FAILED", "NOT RUN"
SECONDS = "{seconds}"  # In a command, it stands for the time that the stage has.
GRACE_SECONDS = 2  # For a stage to end once it is asked to.
KEPT_BYTES = 50_000  # Of each end of a stage's output.
SHOWN_FAILURES, SHOWN_CHARACTERS = 4, 900


@dataclass(frozen=True)
class Stage:
    layer: str
    name: str
    command: Sequence[str | Path]
    environment: dict[str, str] = field(default_factory=dict)
    proof: str = ""  # A pattern that its output has if it tested anything.
    may_skip: bool = False  # Otherwise it fails without that proof.
    meaning: str = ""  # Of a failure.
    shown: bool = False  # Its output is a result.


@dataclass(frozen=True)
class Wave:
    """Stages that run side by side, once the wave before has ended."""

    stages: list[Stage]
    seconds: float  # For each stage.
    log: str
    width: int = max(2, len(os.sched_getaffinity(0)))


@dataclass(frozen=True)
class Result:
    stage: Stage
    outcome: str
    why: str = ""
    seconds: float = 0
    output: str = ""

    def line(self) -> str:
        title = f"{self.stage.layer}: {self.stage.name}"
        return f"{self.outcome:8}{self.seconds:4.0f} s  {title}" + f" ({self.why})" * bool(self.why)


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Ends all that a stage started. mpirun's ranks leave its process group, not its session."""
    leader.terminate()
    with suppress(subprocess.TimeoutExpired):
        leader.wait(GRACE_SECONDS)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == leader.pid:
                os.kill(pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver outlives even that.
        leader.wait(0.5)


def both_ends(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    if size <= 2 * KEPT_BYTES:
        parts = [os.pread(descriptor, size, 0)]
    else:
        parts = [os.pread(descriptor, KEPT_BYTES, start) for start in (0, size - KEPT_BYTES)]
    return b"\n[...]\n".join(parts).decode(errors="replace")


def judge(stage: Stage, status: int, output: str) -> tuple[str, str]:
    if status != 0:
        return FAILED, f"status {status}" if status > 0 else f"signal {-status}"
    if re.search(stage.proof, output):
        return OK, ""
    return (SKIPPED, "") if stage.may_skip else (FAILED, "it tested nothing")


class Scheduler:
    def __init__(self, logs: Path, patience: float = 1) -> None:
        """`patience` multiplies every time limit."""
        self.logs, self.patience = logs, patience
        self.results: list[Result] = []
        self.stopping = threading.Event()
        self._begun_logs: set[str] = set()

    def run(self, waves: Iterable[Wave], seconds: float) -> None:
        """Takes at most `seconds`. No failure stops a later stage."""
        deadline = time.monotonic() + self.patience * seconds - GRACE_SECONDS
        for wave in waves:
            with ThreadPoolExecutor(wave.width) as pool:
                limit = self.patience * wave.seconds
                runs = [pool.submit(self._attempt, stage, limit, deadline) for stage in wave.stages]
                for run in runs:
                    self._record(run.result(), wave.log)

    def _attempt(self, stage: Stage, limit: float, deadline: float) -> Result:
        start = time.monotonic()
        limit = min(limit, deadline - start)
        if self.stopping.is_set() or limit <= 0:
            return Result(stage, NOT_RUN, "stopped" if self.stopping.is_set() else "out of time")
        # A file, as a pipe would stay open for as long as any child that hangs.
        with tempfile.TemporaryFile() as file:
            try:
                process = subprocess.Popen(
                    [str(word).replace(SECONDS, f"{limit:.0f}") for word in stage.command],
                    env=os.environ | stage.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            except OSError as error:
                return Result(stage, SKIPPED if stage.may_skip else FAILED, str(error))
            while process.poll() is None and time.monotonic() < start + limit:
                if self.stopping.wait(0.05):
                    break
            status = process.poll()
            end_session(process)
            output = both_ends(file.fileno())
        if status is None:
            outcome = FAILED
            why = "stopped" if self.stopping.is_set() else f"no end within {limit:.0f} s"
        else:
            outcome, why = judge(stage, status, output)
        return Result(stage, outcome, why, time.monotonic() - start, output)

    def _record(self, result: Result, log: str) -> None:
        self.results.append(result)
        print(result.line(), flush=True)
        with open(self.logs / log, "a" if log in self._begun_logs else "w") as file:
            file.write(f"== {result.line()}\n{result.output}\n")
        self._begun_logs.add(log)
        # After each stage, in case this process is killed.
        (self.logs / "summary.txt").write_text(self.summary())

    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome in (FAILED, NOT_RUN)]

    def summary(self) -> str:
        """What matters most comes last, where the end of a long output still has it."""
        failures = self.failures()
        lines = [r.output for r in self.results if r.stage.shown and r.output]
        for result in [result for result in failures if result.output][:SHOWN_FAILURES]:
            lines += [f"== {result.line()}", result.output[-SHOWN_CHARACTERS:]]
        for layer in dict.fromkeys(result.stage.layer for result in self.results):
            outcomes = [r.outcome for r in self.results if r.stage.layer == layer]
            counts = (f"{outcomes.count(kind)} {kind}" for kind in dict.fromkeys(outcomes))
            lines.append(f"{layer:24}{', '.join(counts)}")
        for result in failures:
            lines.append(result.line())
            if result.outcome == FAILED and result.stage.meaning:
                lines.append(f"  {result.stage.meaning}")
        if failures:
            lines.append(f"The first layer that did not pass: {failures[0].stage.layer}.")
        outcomes = [result.outcome for result in self.results]
        passed, skipped = outcomes.count(OK), outcomes.count(SKIPPED)
        lines.append(f"{passed} passed, {len(failures)} failed, {skipped} skipped")
        return "\n".join(lines) + "\n"
