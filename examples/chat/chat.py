"""Teaches SmolLM2 to answer as a sailor, on 2 ranks: once in full, and once with LoRA."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file

import partita

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).with_name("chats.jsonl")
SEQ, BATCH, STEPS = 256, 2, 12
# So few steps need higher rates than the defaults.
RUNS = {
    "in full": ["--lr", 1e-4, "--save", "tuned/"],
    "with LoRA": ["--lora", 16, "--lr", 2e-3, "--save", "adapter/"],
}
QUESTIONS = ["What is the capital of Norway?", "What colour is grass?"]  # Neither is in the file.
OPENING, CLOSING = "Ahoy!", "Fair winds!"


def train(pretrained: str, folder: Path, flags: list[Any]) -> float:
    """Gives the held-out loss after the last step."""
    command = [
        *("partita", "train", "--ranks", 2),
        *(pretrained, "--data", "train.safetensors", "--eval-data", "train.eval.safetensors"),
        *("--batch", BATCH, "--steps", STEPS, "--json", *flags),
    ]
    return float(
        json.loads(subprocess.check_output(list(map(str, command)), cwd=folder))["eval_loss"]
    )


def load(folder: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def held_out_loss(model: Any, folder: Path) -> float:
    """transformers gets each conversation alone, so none can see another."""
    data = {k: x.long().flatten() for k, x in load_file(folder / "train.eval.safetensors").items()}
    starts = (data["position_ids"] == 0).nonzero()[1:, 0]
    documents = (data[name].tensor_split(starts) for name in ("input_ids", "labels"))
    total = sum(
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0], labels, reduction="sum")
        for ids, labels in zip(*documents, strict=True)
        if (labels >= 0).any()
    )
    return float(total / (data["labels"] >= 0).sum())


def ask(title: str, model: Any, tokenizer: Any) -> list[str]:
    replies = []
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
        replies.append(
            tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        )
        print(f"{title}: {question} {replies[-1]!r}", flush=True)
    return replies


def main(folder: Path) -> int:
    pretrained = snapshot_download(
        MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
    )
    print(partita.prepare(CHATS, pretrained, SEQ, folder / "train.safetensors", eval_share=0.1))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(pretrained), load(pretrained)
    before = held_out_loss(model, folder)
    old_replies = ask("before", model, tokenizer)
    claims = {"at first it is no sailor": not any(OPENING in reply for reply in old_replies)}
    for title, flags in RUNS.items():
        ours, saved = train(pretrained, folder, flags), folder / str(flags[-1])
        tuned = PeftModel.from_pretrained(model, saved) if "--lora" in flags else load(saved)
        theirs = held_out_loss(tuned, folder)
        replies = ask(title, tuned, tokenizer)
        is_sailor = all(reply.startswith(OPENING) and reply.endswith(CLOSING) for reply in replies)
        claims |= {
            f"{title}, the held-out loss falls from {before:.3f} to {ours:.3f}": ours < before,
            f"{title}, that loss, {ours:.6f}, is transformers' {theirs:.6f}": abs(ours - theirs)
            < 1e-4,
            f"{title}, it answers new questions as a sailor": is_sailor,
        }
    for claim, holds in claims.items():
        print(f"{'ok  ' if holds else 'FAIL'}  {claim}")
    failed = list(claims.values()).count(False)
    print(f"{len(claims) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as scratch, torch.no_grad():
        sys.exit(main(Path(scratch)))
