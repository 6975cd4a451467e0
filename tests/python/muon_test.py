"""Holds `--optimizer muon` to PyTorch's Muon and AdamW, tensor by tensor."""

import copy
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from support import BATCH, MPIRUN, STEPS, VOCABULARY, Case, Tied, tokens
from torch import nn
from torch.nn import functional

import partita

RATE, DECAY, CLIP, EPSILON = 0.02, 0.1, 0.5, 1e-4
FOUR_RANKS = [*MPIRUN[:-1], "4"]
Tensors = dict[str, torch.Tensor]


def updates_in_pytorch(
    module: nn.Module, data: Tensors, is_hidden: Callable[[str], bool], momentum: float
) -> Tensors:
    start = dict(module.named_parameters())
    module = copy.deepcopy(module)
    named = dict(module.named_parameters())
    optimizers = [
        torch.optim.Muon(
            [x for name, x in named.items() if is_hidden(name)],
            lr=RATE,
            weight_decay=DECAY,
            momentum=momentum,
            adjust_lr_fn="match_rms_adamw",
        ),
        torch.optim.AdamW(
            [x for name, x in named.items() if not is_hidden(name)],
            lr=RATE,
            weight_decay=DECAY,
            eps=EPSILON,
        ),
    ]
    for step in range(STEPS):
        ids, labels = (x.split(BATCH)[step] for x in data.values())
        output = module(ids)
        logits = getattr(output, "logits", output)
        module.zero_grad()
        functional.cross_entropy(logits.flatten(0, -2), labels.flatten()).backward()
        nn.utils.clip_grad_norm_(module.parameters(), CLIP)
        # PyTorch's iteration is always in bfloat16, and ours in the run's precision.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for optimizer in optimizers:
                optimizer.step()
    return {name: (x - start[name]).detach() for name, x in named.items()}


class MuonTest(Case):
    def assert_follows(
        self,
        module: nn.Module,
        input_name: str,
        is_hidden: Callable[[str], bool],
        momentum: float | None = None,
    ) -> None:
        """On one rank, and under random plans on four."""
        data = {input_name: tokens(8), "labels": tokens(8)}
        partita.write_tensors(self.data, data)
        expected = updates_in_pytorch(module, data, is_hidden, momentum or 0.95)
        start = dict(module.named_parameters())
        job = [
            *("--data", self.data, "--batch", BATCH, "--no-shuffle", "--threads", 1),
            *("--optimizer", "muon", "--lr", RATE, "--weight-decay", DECAY, "--clip", CLIP),
            *("--eps", EPSILON, "--dropout", 0, "--save", self.weights),
            *(("--momentum", momentum) if momentum else ()),
        ]
        for seed in range(4):
            plan = ("--strategy", f"random:{seed}") if seed else ()
            self.run_partita("train", *job, *plan, launcher=FOUR_RANKS if seed else ())
            trained = load_file(self.weights)
            errors = {
                name: ((trained[name] - start[name] - update).norm() / update.norm()).item()
                for name, update in expected.items()
            }
            worst = max(errors, key=errors.__getitem__)
            print(f"{plan or 'one rank'}: {errors[worst]:.1e} in {worst}")
            self.assertLess(errors[worst], 0.01, f"{worst} under {plan}")

    def test_llama(self) -> None:
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        module = transformers.LlamaForCausalLM(config).eval()
        self.model = self.folder / "llama"
        module.save_pretrained(self.model)
        self.assert_follows(module, "input_ids", lambda name: "_proj." in name)

    def test_gpt2_whose_matrices_are_packed_and_transposed(self) -> None:
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=4, n_positions=8
        )
        module = transformers.GPT2LMHeadModel(config).eval()
        self.model = self.folder / "gpt2"
        module.save_pretrained(self.model)
        self.assert_follows(
            module, "input_ids", lambda name: ".c_" in name and name.endswith("weight"), 0.8
        )

    def test_an_export_with_a_packed_projection_and_a_tied_head(self) -> None:
        module = Tied().eval()
        partita.export(module, tokens(8)[:1], self.model)
        matrices = {name for name, x in module.named_parameters() if x.ndim == 2}
        self.assert_follows(module, "ids", (matrices - {"embed.weight"}).__contains__)
