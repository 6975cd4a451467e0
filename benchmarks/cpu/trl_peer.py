"""TRL's side, which fine_tuning.py starts. It takes steps when asked, as peer.py does."""
# mypy: disable-error-code="import-not-found, misc"

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from peer import requested_steps
from peft import LoraConfig
from safetensors.numpy import load_file
from trl import SFTConfig, SFTTrainer

NO_LABEL = -100


def packed_rows(path: Path) -> Any:
    """partita's rows, as TRL's own packing would store them: with no padding, and no shift."""
    data, rows = load_file(path), []
    columns = (data[name] for name in ("input_ids", "position_ids", "labels"))
    for ids, positions, labels in zip(*columns, strict=True):
        end = np.flatnonzero(labels != NO_LABEL)[-1] + 2
        rows.append(
            {
                "input_ids": ids[:end].tolist(),
                "labels": [NO_LABEL, *labels[: end - 1].tolist()],
                "seq_lengths": np.diff(np.flatnonzero(positions[:end] == 0), append=end).tolist(),
            }
        )
    return datasets.Dataset.from_list(rows)


class Pace(transformers.TrainerCallback):
    """Holds the trainer between steps. A step's time so includes making its batch."""

    def __init__(self) -> None:
        self.facts: dict[str, float] = {}
        self.steps = requested_steps(self.facts)

    def wait(self, *_: Any, **__: Any) -> None:
        if next(self.steps, "no more") == "no more":
            sys.exit()

    on_train_begin = on_step_end = wait

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.facts.setdefault("first_loss", logs["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--compile", choices=["layers", "model"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--meeting", help="the file through which the ranks find each other")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.ranks > 1:
        os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(args.ranks))
        os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(args.rank))
        torch.distributed.init_process_group(
            "gloo", f"file://{args.meeting}", world_size=args.ranks, rank=args.rank
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = SFTConfig(
        output_dir=str(args.data.parent / "trl"),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=args.batch // args.ranks,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        max_steps=10**6,
        optim="adamw_torch_fused",
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        activation_checkpointing=args.checkpointing,
        torch_compile=args.compile == "model",
        ddp_find_unused_parameters=False,
        logging_first_step=True,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=packed_rows(args.data),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=args.lora, target_modules="all-linear")
        if args.lora
        else None,
        callbacks=[Pace()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if args.compile == "layers":
        for layer in model.model.layers:
            layer.compile()
    trainer.train()


if __name__ == "__main__":
    main()
