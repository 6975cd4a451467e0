"""The jobs on packed chats: the files that both sides read, and transformers' side of them."""
# mypy: disable-error-code="import-not-found, misc"

import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from workloads import Workload

NO_LABEL = -100
COPIES = 32  # Of the one batch in the file, so that epochs seldom end.
LORA_ALPHA = 8  # The default of PEFT and of partita.


def packed_row(seq: int, rng: random.Random) -> tuple[list[int], list[bool]]:
    """Each token's position, and whether it has a label. A chat is a prompt and a longer reply."""
    positions: list[int] = []
    taught: list[bool] = []
    while len(positions) < seq:
        length = min(rng.randint(seq // 8, seq * 5 // 8), seq - len(positions))
        prompt = length * rng.randint(20, 60) // 100
        positions += range(length)
        taught += (prompt <= at < length - 1 for at in range(length))
    return positions, taught


def write(job: Workload, folder: Path) -> None:
    import transformers

    config = transformers.AutoConfig.for_model(**job.config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rng = random.Random(0)
    rows = [packed_row(job.seq, rng) for _ in range(job.batch)]
    positions, taught = (torch.tensor(column) for column in zip(*rows, strict=True))
    ids = torch.randint(config.vocab_size, positions.shape)
    labels = ids.roll(-1, 1).where(taught, NO_LABEL)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    save_file({k: x.repeat(COPIES, 1) for k, x in batch.items()}, folder / "chats.safetensors")


class Adapted(nn.Module):
    """LoRA, for a host that has no PEFT."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.scale = base, LORA_ALPHA / rank
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x)) * self.scale


class WithLoss(nn.Module):
    """Only tokens that have a label pass the head, as in TRL on a GPU."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head

    def forward(self, ids: Tensor, positions: Tensor, taught: Tensor, labels: Tensor) -> Tensor:
        # Without a mask or a cache, transformers takes the documents from the positions.
        hidden = self.body(ids, position_ids=positions, use_cache=False).last_hidden_state
        return nn.functional.cross_entropy(self.head(hidden.flatten(0, 1)[taught]), labels)


def load(job: Workload, folder: Path, masking: str, device: str) -> tuple[nn.Module, list[Tensor]]:
    """A module that returns the loss, and its arguments."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model",
        attn_implementation=masking,
        dtype=torch.bfloat16 if job.lora_rank else torch.float32,  # As partita holds them.
    )
    if job.lora_rank:
        model.requires_grad_(False)
        for parent in list(model.model.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(parent, name, Adapted(child, job.lora_rank))
    data = {k: x[: job.batch] for k, x in load_file(folder / "chats.safetensors").items()}
    labels = data["labels"].flatten()
    taught = (labels != NO_LABEL).nonzero()[:, 0]
    batch = data["input_ids"], data["position_ids"], taught, labels[taught]
    return WithLoss(model).train().to(device), [x.to(device) for x in batch]
