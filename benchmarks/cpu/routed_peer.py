"""transformers' side, which routed_race.py starts. It takes steps when asked, as peer.py does."""
# mypy: disable-error-code="import-not-found"

import argparse
from itertools import cycle
from pathlib import Path

import torch
import transformers
from peer import requested_steps
from safetensors.torch import load_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="?", help="without it, the weights are made")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--experts", choices=["eager", "grouped_mm"])
    parser.add_argument("--ranks", type=int, choices=[1])
    parser.add_argument("--rank", type=int, choices=[0])
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.data is None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(args.model)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(args.model)
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation=args.experts
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    batches = cycle(load_file(args.data)["input_ids"].split(args.batch))
    facts: dict[str, float] = {}
    for _ in requested_steps(facts):
        ids = next(batches)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        facts.setdefault("first_loss", loss.item())


if __name__ == "__main__":
    main()
