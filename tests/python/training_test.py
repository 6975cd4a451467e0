"""Exports models, trains them in partita, and holds losses and weights to PyTorch's."""

import copy

import torch
import transformers
from safetensors.torch import load_file
from support import BATCH, MPIRUN, ROWS, VOCABULARY, Case, Lambda, Tied, classes, state_of, tokens
from torch import nn
from torch.nn import functional

import partita


def padding_mask(length=5):
    return (torch.arange(length) < torch.randint(2, length + 1, (ROWS, 1))).long()


class TrainingTest(Case):
    def round_trip(self, module, data, warnings=0, **how):
        example = {name: x[:1] for name, x in data.items() if name != "labels"}
        state, modes = state_of(module), [part.training for part in module.modules()]
        partita.export(module, example, self.model)
        self.assert_state(module, state)
        self.assertEqual([part.training for part in module.modules()], modes)
        self.assert_trains_as_in_pytorch(module, data, **how)
        self.assertEqual(self.stderr.count("warning:"), warnings, self.stderr)

    def test_equal_zero_scalar_and_unused_parameters_and_buffers(self):
        module = Lambda(
            lambda m, x: m.out(m.b(m.a(x * m.scale).relu()) * m.gain + m.linear),
            a=nn.Linear(4, 4),
            b=nn.Linear(4, 4),
            out=nn.Linear(4, 3),
            unused=nn.Linear(2, 2),
            gain=nn.Parameter(torch.tensor(1.0)),
            scale=nn.Buffer(torch.rand(4), persistent=False),
            linear=torch.rand(4),  # The exporter gives this name to a value too.
        )
        module.b.load_state_dict(module.a.state_dict())
        nn.init.zeros_(module.out.bias)
        self.round_trip(module, {"x": torch.randn(ROWS, 4), "labels": classes()})

    def test_every_kind_of_batch_norm_on_two_ranks(self):
        twice = nn.BatchNorm2d(4, momentum=0.3)
        module = nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(4, 4, 1), twice, nn.Tanh(), twice),
            *(nn.Tanh(), nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
            *(nn.BatchNorm2d(4).eval(), nn.Flatten(), nn.Linear(64, 3), nn.BatchNorm1d(3)),
        )
        data = {"input": torch.randn(ROWS, 2, 4, 4), "labels": classes()}
        self.round_trip(module, data, warnings=1, launcher=MPIRUN)
        self.assertIn("exported in eval mode", self.stderr)

        loss = functional.cross_entropy(module.eval()(data["input"]), data["labels"]).item()
        flags = ("--data", self.data, "--weights", self.weights, "--batch", ROWS)
        self.assertAlmostEqual(self.run_partita("eval", *flags)["loss"], loss, places=5)

    def test_tied_transformer_through_a_saved_onnx_file_on_two_ranks(self):
        module = Tied().eval()
        data = {"ids": tokens(), "labels": tokens()}
        self.round_trip(module, data, save=self.folder / "trained.onnx", launcher=MPIRUN)
        self.assertIs(module.head.weight, module.embed.weight)
        names = {parameter["name"] for parameter in self.run_partita("inspect")["parameters"]}
        self.assertEqual(names, {name for name, _ in module.named_parameters()})

    def test_frozen_parameters_stay_frozen_until_unfrozen(self):
        module = Lambda(
            lambda m, x: m.base(x) + m.up(m.down(x)),
            base=nn.Linear(4, 3).requires_grad_(False),
            down=nn.Linear(4, 2, bias=False),
            up=nn.Linear(2, 3, bias=False),
        )
        nn.init.zeros_(module.up.weight)
        thawed = copy.deepcopy(module).requires_grad_(True)
        data = {"x": torch.randn(ROWS, 5, 4), "labels": torch.randint(3, (ROWS, 5))}
        self.round_trip(module, data)
        self.assert_trains_as_in_pytorch(thawed, data, "--unfreeze", "base.*")

    def test_gradients_stop_where_they_do_in_pytorch(self):
        def forward(m, x):
            h = m.embed(x).mean(1)
            with torch.no_grad():
                gate = m.gate(h).sigmoid()
            steps = h + ((4 * h).round() / 4 - h).detach()
            return m.head(steps * gate * h.data) * torch.tensor([1.0, 2.0, 3.0])

        module = Lambda(
            forward,
            embed=nn.Embedding(4, 4, padding_idx=-2),
            gate=nn.Linear(4, 4),
            head=nn.Linear(4, 3),
        )
        nn.init.normal_(module.embed.weight)
        self.round_trip(module, {"x": torch.randint(4, (ROWS, 5)), "labels": classes()})

    def test_llama_with_a_cache_and_grouped_queries(self):
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        )
        module = transformers.LlamaForCausalLM(config).eval()
        data = {"attention_mask": padding_mask(), "input_ids": tokens(), "labels": tokens()}
        self.round_trip(module, data)
        self.assertIn("model.embed_tokens.weight", load_file(self.weights))
        operators = self.run_partita("inspect")["operators"]
        self.assertIn("Attention", [operator["op"] for operator in operators])

    def test_t5_whose_attention_mask_trains(self):
        config = transformers.T5Config(
            vocab_size=VOCABULARY,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=2,
            dropout_rate=0.0,
        )
        data = {"input_ids": tokens(), "decoder_input_ids": tokens(4), "labels": tokens(4)}
        self.round_trip(transformers.T5ForConditionalGeneration(config), data)

    def test_opt_with_layer_drop_turned_off_and_its_own_loss(self):
        config = transformers.OPTConfig(
            vocab_size=VOCABULARY,
            hidden_size=8,
            ffn_dim=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=8,
        )
        module = transformers.OPTForCausalLM(config).eval()
        data = dict.fromkeys(("input_ids", "labels"), tokens())
        partita.export(module, data | {"use_cache": False}, self.model)
        partita.write_tensors(self.data, data)
        loss = module(**{name: x[:BATCH] for name, x in data.items()}).loss.item()
        self.assertAlmostEqual(self.train("--loss", "model", "--dropout", 0)[0], loss, places=5)

    def test_each_kind_of_dropout_is_on_and_can_be_turned_off(self):
        def forward(m, x):
            # Each kind serves one class, so that each shows in the bias of its own.
            rate = 0.5 if m.training and m.drops else 0.0
            y = x[:, None, :, None] + m.bias[:, None, None, None, None]
            kinds = [
                functional.dropout(y[0], rate),
                functional.dropout2d(y[1], rate),
                functional.scaled_dot_product_attention(y[2], y[2], y[2], dropout_p=rate),
            ]
            return torch.stack([kind.mean((1, 2, 3)) for kind in kinds], 1)

        module = Lambda(forward, bias=nn.Parameter(torch.rand(3)), drops=True).eval()
        calm = copy.deepcopy(module)
        calm.drops = False
        data = {"x": torch.rand(ROWS, 4), "labels": classes()}
        partita.export(module, data["x"], self.model)
        self.assert_trains_as_in_pytorch(module, data, "--dropout", 0, reference=calm)
        self.run_partita("plan", "--batch", BATCH, "--dump", self.folder / "dump")
        graph = (self.folder / "dump/graph.txt").read_text()
        self.assertRegex(graph, r"(?s)(\b(rate|dropout)=0\.5\b.*){3}")
