"""The jobs that both sides train."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Job:
    title: str
    batch: int
    steps: int  # Timed in each round.
    seq: int = 0
    config: dict[str, Any] = field(default_factory=dict)  # Without one, partita reads ONNX.


def config(path: str) -> dict[str, Any]:
    return dict(json.loads((ROOT / path).read_text()))


JOBS = {
    "gpt2": Job(
        "GPT-2, 6 layers, 8 x 128",
        batch=8,
        steps=2,
        seq=128,
        config=config("configs/models/gpt2-124m/config.json") | {"n_layer": 6},
    ),
    "resnet": Job("ResNet-18, batch 16", batch=16, steps=3),
    "mlp": Job("MLP 784-4096-4096-10, batch 256", batch=256, steps=7),
    "demo": Job(
        "the demo's transformer, 16 x 64",
        batch=16,
        steps=50,
        seq=64,
        config=config("examples/demo/config.json"),
    ),
}
