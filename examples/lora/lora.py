"""Teaches DistilGPT2 to write docstrings, by training LoRA adapters alone on 2 ranks."""

import importlib
import inspect
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import partita

MODEL = "distilbert/distilgpt2"
DOCUMENTED = ("cmath", "inspect", "itertools", "math", "operator", "os", "shutil", "statistics")
BATCH, SEQ, STEPS, RANK = 8, 24, 30, 8
IGNORED = -100


class Adapted(nn.Module):  # type: ignore[misc, unused-ignore]
    """A layer with a product of low rank beside it, which starts at zero."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = base
        self.lora_down = nn.Linear(inputs, RANK, bias=False)
        self.lora_up = nn.Linear(RANK, outputs, bias=False)
        nn.init.zeros_(self.lora_up.weight)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.lora_up(self.lora_down(x))


def adapted_model() -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    width = model.config.n_embd
    for block in model.transformer.h:
        block.attn.c_attn = Adapted(block.attn.c_attn, width, 3 * width)
    return model


def rows_of_docstrings(tokenizer: Any) -> Iterator[dict[str, list[int]]]:
    """Each row is a function's name and its docstring's first line. Padding has no label."""
    end = tokenizer.eos_token_id
    docs = {
        name: inspect.getdoc(function)
        for module in map(importlib.import_module, DOCUMENTED)
        for name, function in inspect.getmembers(module, inspect.isroutine)
        if not name.startswith("_") and function.__doc__
    }
    for name, doc in docs.items():
        ids = [*tokenizer(f"{name}(): {str(doc).splitlines()[0]}").input_ids, end]
        yield {"input_ids": (ids + [end] * SEQ)[:SEQ], "labels": (ids[1:] + [IGNORED] * SEQ)[:SEQ]}


def run_partita(folder: Path, verb: str, *flags: object, ranks: int = 1) -> Any:
    launcher = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks)
    command = [*launcher, "partita", verb, "model.onnx", "--batch", BATCH, "--json", *flags]
    return json.loads(subprocess.check_output(list(map(str, command)), cwd=folder))


def planned_memory(folder: Path, *flags: str) -> dict[str, int]:
    """Of one device, so that nothing is sharded."""
    plan = run_partita(folder, "plan", "--devices", 1, "--microbatches", 1, *flags)
    return {**plan["stage_details"][0]["memory_bytes"], "peak": plan["peak_bytes"]}


def loss_of(model: Any, path: Path) -> float:
    data = load_file(path)
    with torch.no_grad():
        logits = model(data["input_ids"]).logits
    return float(nn.functional.cross_entropy(logits.flatten(0, 1), data["labels"].flatten()))


def main(folder: Path) -> int:
    torch.manual_seed(0)
    rows = list(rows_of_docstrings(AutoTokenizer.from_pretrained(MODEL)))
    valid = folder / "valid.safetensors"
    partita.write_dataset(valid, rows[::20])
    partita.write_dataset(folder / "train.safetensors", (r for i, r in enumerate(rows) if i % 20))

    model = adapted_model()
    example = {"input_ids": torch.tensor([rows[0]["input_ids"]])}
    partita.export(model, example, folder / "model.onnx")
    lora, full = planned_memory(folder), planned_memory(folder, "--unfreeze", "transformer.*")
    result = run_partita(
        *(folder, "train", "--data", "train.safetensors", "--eval-data", valid),
        *("--steps", STEPS, "--lr", 3e-3, "--save", "trained.safetensors"),
        ranks=2,
    )

    before, start = loss_of(model, valid), {n: p.clone() for n, p in model.named_parameters()}
    partita.load_into(model, folder / "trained.safetensors")
    after, ours = loss_of(model, valid), result["eval_loss"]
    changed = {name for name, p in model.named_parameters() if not p.equal(start[name])}
    adapters = {name for name in start if ".lora_" in name}
    count = sum(start[name].numel() for name in adapters)

    print(f"\n{'planned MB':12}{'adapters':>10}{'all':>10}")
    for kind in lora:
        print(f"{kind:12}{lora[kind] / 1e6:10.1f}{full[kind] / 1e6:10.1f}")
    claims = {
        f"the {count:,} weights of the adapters changed, and no others": changed == adapters,
        # AdamW keeps two floats for each weight that trains.
        "the plan holds optimizer state for those alone": lora["optimizer"] < 1.01 * 8 * count,
        f"the validation loss falls from {before:.3f} to {after:.3f}": after < before,
        f"that loss, {after:.6f}, is partita's {ours:.6f}": abs(after - ours) < 1e-4,
    }
    for claim, holds in claims.items():
        print(f"{'ok  ' if holds else 'FAIL'}  {claim}")
    failed = list(claims.values()).count(False)
    print(f"{len(claims) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
