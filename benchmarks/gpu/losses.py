"""Fifty steps of GPT-2 124M in partita and in transformers, from the same weights and data.

    python3 benchmarks/gpu/losses.py    with partita on PATH, and a PyTorch for CUDA

Its status is 1 if a loss of partita's strays from PyTorch's in float32, or does not fall. With
--tiny it runs a small model on the CPU.
"""
# mypy: disable-error-code="import-not-found"

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zlib
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
from workloads import FULL, TINY, Workload, english_text

STEPS = 50
RATE, DECAY, CLIP = 1e-4, 0.1, 1.0
TOLERANCES = {"fp32": 1e-3, "bf16": 1e-2}  # Relative, for each step's loss.


def read_tokens(job: Workload) -> torch.Tensor:
    """Real text, over and over. With no tokenizer at hand, each word is hashed to a token."""
    words = re.findall(r"\w+|[^\w\s]+", english_text())
    tokens = (zlib.crc32(word.encode()) % job.config["vocab_size"] for word in cycle(words))
    return torch.tensor(list(islice(tokens, STEPS * job.batch * job.seq + 1)))


def peer_losses(
    job: Workload, folder: Path, tokens: torch.Tensor, device: str, precision: str
) -> list[float]:
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).to(device).eval()  # No dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=DECAY)
    inputs = tokens[:-1].view(STEPS, job.batch, job.seq).to(device)
    losses = []
    for ids, labels in zip(inputs, tokens[1:].view(STEPS, -1).to(device), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            logits = model(ids, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def our_losses(job: Workload, folder: Path, device: str, precision: str) -> list[float]:
    metrics = folder / f"{precision}.jsonl"
    command = ["partita", "train", str(folder), f"--data={folder / 'tokens.bin'}", "--no-shuffle"]
    command += [f"--batch={job.batch}", f"--seq={job.seq}", f"--steps={STEPS}", "--dropout=0"]
    command += [f"--lr={RATE}", f"--weight-decay={DECAY}", f"--clip={CLIP}"]
    command += [f"--device={device}", f"--precision={precision}", f"--metrics={metrics}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    job, device = (TINY["gpt2"], "cpu") if parser.parse_args().tiny else (FULL["gpt2"], "cuda")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = read_tokens(job)
    runs = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = transformers.AutoConfig.for_model(**job.config)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        tokens.numpy().astype("<u2").tofile(folder / "tokens.bin")
        for precision in TOLERANCES:
            runs["partita", precision] = our_losses(job, folder, device, precision)
        for precision in TOLERANCES:
            runs["PyTorch", precision] = peer_losses(job, folder, tokens, device, precision)

    expected = runs["PyTorch", "fp32"]
    print(f"| {job.title} | step 1 | step 10 | step {STEPS} | furthest from PyTorch's fp32 |")
    print("| --- " * 5 + "|")
    failed = 0
    for (side, precision), losses in runs.items():
        errors = [abs(got / want - 1) for got, want in zip(losses, expected, strict=True)]
        figures = " | ".join(f"{losses[step - 1]:.5f}" for step in (1, 10, STEPS))
        print(f"| {side}, {precision} | {figures} | {max(errors):.1e} |")
        follows = all(error <= TOLERANCES[precision] for error in errors)
        failed += side == "partita" and not (follows and sum(losses[-10:]) < sum(losses[:10]))
    print(f"\n{len(TOLERANCES) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
