"""PyTorch's side of one job, which race.py starts. It prints its figures as JSON."""
# mypy: disable-error-code="import-not-found, misc"

import argparse
import json
import resource
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from statistics import median

import chats
import models
import routed
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import FULL, TINY, Workload

ATTENTION = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
CLASSES = 1000
WARM_UP_STEPS = 3


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            models.normed_conv(inputs, width, 1, 1),
            nn.ReLU(inplace=True),
            models.normed_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            models.normed_conv(width, 4 * width, 1, 1),
        )
        widens = inputs != 4 * width
        self.skip = models.normed_conv(inputs, 4 * width, 1, stride) if widens else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def resnet(depths: tuple[int, ...]) -> nn.Module:
    layers = [models.normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage > 0 and block == 0 else 1))
            channels = 256 << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


def export(job: Workload, path: str) -> None:
    torch.onnx.export(
        resnet(job.depths),
        (torch.randn(2, 3, job.image_side, job.image_side),),
        path,
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
    )


def make(job: Workload, vocabulary: int, experts: str) -> tuple[nn.Module, Tensor, Tensor]:
    if not job.config:
        images = torch.randn(job.batch, 3, job.image_side, job.image_side)
        return (
            resnet(job.depths).to(memory_format=torch.channels_last),
            images.contiguous(memory_format=torch.channels_last),
            torch.randint(CLASSES, (job.batch,)),
        )
    config = job.config | {"vocab_size": vocabulary}
    ids, labels = (torch.randint(job.config["vocab_size"], (job.batch, job.seq)) for _ in range(2))
    if job.is_routed:
        return routed.Logits(job, experts), ids, labels
    is_gpt2 = config["model_type"] == "gpt2"
    return models.Gpt2(config) if is_gpt2 else models.llama(config, job.seq), ids, labels


def training_step(job: Workload, device: str, args: argparse.Namespace) -> Callable[[], Tensor]:
    if job.has_chats:
        with_loss, batch = chats.load(job, args.folder, args.masking, device)
    else:
        with torch.device(device):
            model, *batch = make(job, args.vocabulary, args.experts)
        with_loss = models.WithLoss(model)
    trained = [weight for weight in with_loss.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    # For a CPU, generating code would take minutes and show nothing more of this script.
    how = {"backend": "aot_eager"} if args.tiny else {"mode": args.mode}
    loss_of = with_loss if args.mode == "uncompiled" else torch.compile(with_loss, **how)

    def step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()  # For the modes that use CUDA graphs.
        attention = sdpa_kernel(ATTENTION[args.attention]) if args.attention else nullcontext()
        with attention, torch.autocast(device, torch.bfloat16):
            loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def seconds_of(step: Callable[[], object], count: int, device: str) -> list[float]:
    """On a GPU, the host runs ahead as far as it likes, and events time the steps."""
    if device == "cpu":
        times = [time.perf_counter()]
        for _ in range(count):
            step()
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def measure(job: Workload, args: argparse.Namespace) -> dict[str, object]:
    device = "cpu" if args.tiny else "cuda"
    start = time.perf_counter()
    torch.backends.cudnn.benchmark = True
    step = training_step(job, device, args)
    first_loss = step().item()  # This waits for the whole step.
    first_step_seconds = time.perf_counter() - start
    seconds_of(step, WARM_UP_STEPS, device)
    torch.cuda.empty_cache()  # What tuning took does not count as the step's memory.
    seconds = seconds_of(step, args.steps, device)
    if args.tiny:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    else:
        free, total = torch.cuda.mem_get_info()  # As partita measures it.
        peak_bytes = total - free
    return {
        "step_seconds": median(seconds),
        "first_step_seconds": first_step_seconds,
        "first_loss": first_loss,
        "peak_bytes": peak_bytes,
        "setting": f"{'CPU' if args.tiny else torch.cuda.get_device_name()}, "
        f"PyTorch {torch.__version__}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=list(FULL))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument(
        "--export", metavar="PATH", help="only write the ResNet, or the chats' files"
    )
    parser.add_argument("--folder", type=Path, help="where the chats' files were written")
    parser.add_argument("--masking", choices=["sdpa", "flex_attention"], default="sdpa")
    parser.add_argument("--experts", choices=["grouped_mm", "eager"], default="grouped_mm")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--mode", default="default")
    parser.add_argument("--attention", choices=list(ATTENTION))
    parser.add_argument("--vocabulary", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(0)
    job = (TINY if args.tiny else FULL)[args.job]
    if args.export and job.has_chats:
        chats.write(job, Path(args.export))
    elif args.export:
        export(job, args.export)
    print(json.dumps({} if args.export else measure(job, args)))


if __name__ == "__main__":
    main()
