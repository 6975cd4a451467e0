"""Fine-tunes DistilGPT2 on Python's language reference, on 2 ranks, and generates text from it."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import partita

MODEL = "distilbert/distilgpt2"
BATCH, SEQ, STEPS = 4, 64, 30
PROMPT = "A function definition"


def write_text(folder: Path, tokenizer: Any) -> None:
    """Holds out every 80th paragraph. Topics repeat each other, so each paragraph is taken once."""
    every = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(part for part in every if len(part) > 200))
    held_out = paragraphs[::80]
    rest = (part for part in paragraphs if part not in held_out)
    for name, texts in ("train.bin", rest), ("valid.bin", held_out):
        print(f"{name}: {partita.write_tokens(folder / name, texts, tokenizer):,} tokens")


def train(pretrained: str, folder: Path) -> list[dict[str, float]]:
    command = [
        *("partita", "train", "--ranks", 2),
        *(pretrained, "--batch", BATCH, "--seq", SEQ, "--steps", STEPS, "--lr", 1e-4),
        *("--data", "train.bin", "--eval-data", "valid.bin", "--eval-every", STEPS // 2),
        # These two make the first step one that transformers can repeat.
        *("--dropout", 0, "--no-shuffle"),
        *("--metrics", "metrics.jsonl", "--save", "tuned/"),
    ]
    subprocess.run(list(map(str, command)), cwd=folder, check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def loss_of(model: Any, path: Path, rows: int | None = None) -> float:
    """Cuts the tokens into windows as partita does."""
    tokens = torch.from_numpy(np.fromfile(path, "<u2").astype(np.int64))
    windows = tokens.unfold(0, SEQ + 1, SEQ)[:rows]
    with torch.no_grad():
        logits = model(windows[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()))


def generate(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(
        **prompt, max_new_tokens=24, no_repeat_ngram_size=2, pad_token_id=tokenizer.eos_token_id
    )
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))


def main(folder: Path) -> int:
    pretrained = snapshot_download(
        MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
    )
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    write_text(folder, tokenizer)
    steps = train(pretrained, folder)

    model = AutoModelForCausalLM.from_pretrained(pretrained)
    first, before = (
        loss_of(model, folder / "train.bin", BATCH),
        loss_of(model, folder / "valid.bin"),
    )
    old_text = generate(model, tokenizer)
    model = AutoModelForCausalLM.from_pretrained(folder / "tuned")
    after = loss_of(model, folder / "valid.bin")
    new_text = generate(model, AutoTokenizer.from_pretrained(folder / "tuned"))

    print(f"\nbefore: {old_text!r}\nafter:  {new_text!r}\n")
    ours, last = steps[0]["loss"], steps[-1]["eval_loss"]
    claims = {
        f"the first loss, {ours:.6f}, is transformers' {first:.6f}": abs(ours - first) < 1e-4,
        f"the validation loss falls from {before:.3f} to {last:.3f}": last < before,
        f"that loss, {last:.6f}, is transformers' {after:.6f}": abs(last - after) < 1e-4,
        "transformers generates new text from the result": new_text not in (PROMPT, old_text),
    }
    for claim, holds in claims.items():
        print(f"{'ok  ' if holds else 'FAIL'}  {claim}")
    failed = list(claims.values()).count(False)
    print(f"{len(claims) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
