"""Trains a model with 3 GB of external weights, and checks what only that size shows.

    ./dev run python3 benchmarks/large_files.py

It needs 8 GB of memory, and 13 GB in the temporary folder.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

LAYERS, ROWS, RANKS = 48, 4, 4
SMALL_WIDTH, WIDTH = 64, 4096


@dataclass
class Result:
    status: int
    out: str
    err: str
    peak_bytes: int  # Of the largest rank.

    def value(self, key: str) -> float:
        require(self.status == 0, f"the status is {self.status}:\n{self.err}")
        return float(json.loads(self.out)[key])


def require(condition: bool, fault: str) -> None:
    if not condition:
        sys.exit(fault)


def write_job(folder: Path, width: int) -> list[str]:
    """Residual layers that start as zeros. Returns the flags, for use from another folder."""
    folder.mkdir()
    size = 4 * width * width
    weights = ", ".join(
        f'float[{width}, {width}] w{i} = ["location": "weights", "offset": "{i * size}"]'
        for i in range(LAYERS)
    )
    nodes = "\n".join(
        f"p{i} = MatMul(x{i}, w{i})\nx{i + 1} = Add(x{i}, p{i})" for i in range(LAYERS)
    )
    rows = f"float[{ROWS}, {width}]"
    (folder / "model.onnxtxt").write_text(
        f'<ir_version: 10, opset_import: ["" : 18]>\n'
        f"deep ({rows} x0) => ({rows} x{LAYERS}) <{weights}> {{\n{nodes}\n}}"
    )
    with (folder / "weights").open("wb") as file:
        file.truncate(LAYERS * size)
    count = ROWS * width
    header = json.dumps(
        {
            name: {"dtype": "U8", "shape": [ROWS, width], "data_offsets": [at, at + count]}
            for name, at in (("x0", 0), ("labels", count))
        }
    ).encode()
    data = len(header).to_bytes(8, "little") + header + b"\1" * count + b"\2" * count
    (folder / "data.safetensors").write_bytes(data)
    return [f"{folder}/model.onnxtxt", "--loss", "mse", "--optimizer", "sgd", "--strategy", "fsdp"]


def run(*arguments: str) -> Result:
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(RANKS)]
    with Path("out").open("w") as out, Path("err").open("w") as err:
        job = subprocess.Popen(
            [*launcher, "partita", *arguments, "--json"],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = os.waitstatus_to_exitcode(status)
    return Result(
        job.returncode, Path("out").read_text(), Path("err").read_text(), usage.ru_maxrss * 1024
    )


def train(job: list[str], *flags: str) -> Result:
    data = str(Path(job[0]).with_name("data.safetensors"))
    return run("train", *job, "--device", "cpu", "--data", data, "--lr", "0.002", *flags)


def main() -> None:
    small, large = write_job(Path("small"), SMALL_WIDTH), write_job(Path("large"), WIDTH)
    bare = train(small, "--steps", "1").peak_bytes
    predicted = run("plan", *large, "--devices", str(RANKS)).value("peak_bytes")
    print(f"predicted {predicted / 1e6:.0f} MB; a rank with a tiny model takes {bare / 1e6:.0f} MB")

    saving = ["--checkpoint", "saved", "--checkpoint-keep", "1", "--resume"]
    first = train(large, "--steps", "1", *saving)
    resumed = train(large, "--steps", "2", *saving, "--save", "trained.onnx")
    require(resumed.value("loss") < first.value("loss"), "the loss did not fall")
    require(resumed.value("steps_taken") == 1, "it did not resume")
    for name, result in (("load, step, checkpoint", first), ("resume, step, --save", resumed)):
        ratio = (result.peak_bytes - bare) / predicted
        print(
            f"{name}: {result.peak_bytes / 1e6:.0f} MB, {ratio:.3f} of the prediction beyond that"
        )
        require(ratio < 1.02, "a rank held more than its plan predicts")

    held_out = ["--loss", "mse", "--device", "cpu", "--data", "large/data.safetensors"]
    saved = run("eval", "trained.onnx", *held_out, "--strategy", "fsdp")
    require(saved.value("loss") < resumed.value("loss"), "the saved model lacks the last step")

    os.truncate("large/weights", Path("large/weights").stat().st_size - 1)
    cut = train(large, "--steps", "1")
    require(cut.status == 2 and f"tensor 'w{LAYERS - 1}'" in cut.err, f"not refused:\n{cut.err}")
    print("saved as ONNX past 2 GB and read back; a file that was cut short is refused by tensor")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
