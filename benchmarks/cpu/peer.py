"""PyTorch's side, which compare.py starts.

For each count on standard input it takes that many steps, and prints a line of JSON with their
seconds and its peak memory. In between it sleeps, so that the two sides can take turns.
"""
# mypy: disable-error-code="import-not-found"

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import models
import torch
from jobs import JOBS
from torch import Tensor, nn

SGEMM_SIDE = 3072


def make(name: str, rows: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A job's model, with inputs and labels for `rows` rows."""
    job = JOBS[name]
    if name == "resnet":
        return models.resnet18(), torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))
    if name == "mlp":
        model = nn.Sequential(
            nn.Linear(784, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 10)
        )
        return model, torch.randn(rows, 784), torch.randint(10, (rows,))
    ids, labels = torch.randint(job.config["vocab_size"], (2, rows, job.seq))
    model = models.Gpt2(job.config) if name == "gpt2" else models.llama(job.config, job.seq)
    return model, ids, labels


def describe(name: str, onnx_path: str) -> None:
    """Prints the operations in a step's matrix products, and exports the model if need be."""
    from torch.utils.flop_counter import FlopCounterMode

    job = JOBS[name]
    with torch.device("meta"):
        model, inputs, labels = make(name, job.batch)
    with FlopCounterMode(display=False) as counter:
        models.WithLoss(model)(inputs, labels).backward()
    if not job.config:
        model, inputs, _ = make(name, 2)
        torch.onnx.export(
            model,
            (inputs,),
            onnx_path,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
        )
    print(json.dumps({"flops": counter.get_total_flops(), "version": torch.__version__}))


def sgemm_step() -> Callable[[], object]:
    a, b, c = torch.randn(3, SGEMM_SIDE, SGEMM_SIDE)
    return lambda: torch.mm(a, b, out=c)


def training_step(args: argparse.Namespace) -> Callable[[], object]:
    model, inputs, labels = make(args.job, JOBS[args.job].batch // args.ranks)
    if inputs.dim() == 4:
        model = model.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    model = models.WithLoss(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if args.ranks > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{args.meeting}", world_size=args.ranks, rank=args.rank
        )
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if args.compile:
        model = torch.compile(model)

    def step() -> None:
        model(inputs, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def requested_steps(facts: dict[str, float]) -> Iterator[None]:
    """Yields for each step that standard input asks for, and times it until it is resumed."""
    for line in sys.stdin:
        seconds = []
        for _ in range(int(line)):
            start = time.perf_counter()
            yield
            seconds.append(time.perf_counter() - start)
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        answer = {"seconds": seconds, "peak_bytes": 1024 * int(kibibytes)}
        print(json.dumps(answer | facts), flush=True)


def serve(step: Callable[[], object], facts: dict[str, float]) -> None:
    for _ in requested_steps(facts):
        step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*JOBS, "sgemm"])
    parser.add_argument("--describe", metavar="ONNX")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--meeting", help="the file through which the ranks find each other")
    args = parser.parse_args()
    torch.manual_seed(args.rank)
    if args.describe:
        describe(args.job, args.describe)
    elif args.job == "sgemm":
        serve(sgemm_step(), {"flops": 2 * SGEMM_SIDE**3})
    else:
        serve(training_step(args), {})


if __name__ == "__main__":
    main()
