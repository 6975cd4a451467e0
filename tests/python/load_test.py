"""`load_into`, on files that fit, files that do not, and exports of `torch.onnx.export`."""

import json
import warnings

import torch
from safetensors.torch import load_file, save_file
from support import ROWS, Case, Lambda, Tied, state_of, tokens
from torch import nn

import partita


def square_layers():
    """No weight can be told from another, or from its transpose, by its shape."""
    inner = Lambda(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(4, 4, bias=False))
    return Lambda(
        lambda m, x: m.fc(m.layers[1](m.layers[0](m.inner(m.attend(x, x, x)[0])))),
        attend=nn.MultiheadAttention(4, 2, batch_first=True),
        inner=inner,
        layers=nn.ModuleList([nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4))]),
        fc=nn.Linear(4, 4),
    )


class LoadTest(Case):
    def test_a_sharded_folder_with_a_tie_under_its_second_name(self):
        module, state = Tied().bfloat16(), state_of(Tied())
        stored = {name: x for name, x in state.items() if name != "embed.weight"}
        shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(stored)}
        for shard in set(shards.values()):
            save_file({n: x for n, x in stored.items() if shards[n] == shard}, self.folder / shard)
        index = json.dumps({"weight_map": shards})
        (self.folder / "model.safetensors.index.json").write_text(index, "utf-8-sig")
        before = list(module.parameters())
        partita.load_into(nn.DataParallel(module), self.folder)
        self.assert_state(module, {name: x.bfloat16() for name, x in state.items()})
        self.assertEqual(list(map(id, module.parameters())), list(map(id, before)))

    def test_every_difference_is_named_and_nothing_is_loaded(self):
        module, stored = Tied().half(), state_of(Tied())
        stored["stranger"] = stored.pop("layers.1.norm2.bias")
        stored["layers.0.self_attn.in_proj_weight"] = torch.zeros(8, 24)
        stored["head.weight"] += 1
        stored["layers.0.norm1.bias"][0] = 1e6
        save_file(stored, self.weights)
        state = state_of(module)
        with self.assert_refused(
            r"(?s)has no 'stranger'.*lacks 'layers.1.norm2.bias'.*in_proj_weight: \[8, 24\], not "
            r"\[24, 8\].*copies of 'embed.weight'.*'layers.0.norm1.bias' would overflow"
        ):
            partita.load_into(module, self.weights)
        self.assert_state(module, state)

    def test_unreadable_files_are_refused(self):
        module = nn.Linear(4, 4)
        save_file(state_of(module), self.weights)
        self.weights.write_bytes(self.weights.read_bytes()[:-1])
        self.model.write_bytes(b"\xff" * 9)
        (self.folder / "config.json").write_text("{}")
        (self.folder / "empty.ONNX").touch()
        for name, reason in [
            ("weights.safetensors", "cannot be read as safetensors"),
            ("absent.safetensors", "cannot be read as safetensors"),
            (".", "model.safetensors cannot be read"),
            ("model.onnx", "cannot be read as ONNX"),
            ("config.json", "not an index"),
            ("empty.ONNX", "holds no weights"),
        ]:
            with self.subTest(name), self.assert_refused(reason):
                partita.load_into(module, self.folder / name)


class OtherExportsTest(Case):
    def export(self, module, example, dynamo):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module.eval(),
                (example[:6],),
                self.model,
                input_names=["x"],
                dynamo=dynamo,
                verbose=False,
            )

    def check_square_layers(self, dynamo, renamed):
        module = square_layers()
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=0.5)
        data = {"x": torch.randn(ROWS, 5, 4), "labels": torch.randint(4, (ROWS, 5))}
        self.export(module, data["x"], dynamo)
        self.assert_trains_as_in_pytorch(module, data, save=self.folder / "trained.onnx")

        self.train()
        self.assertGreaterEqual(sum(n.startswith(renamed) for n in load_file(self.weights)), 4)
        other = square_layers()
        with self.assert_refused("pass its file as exported="):
            partita.load_into(other, self.weights)
        partita.load_into(other, self.weights, exported=self.model)
        self.assert_state(other, state_of(module))

    def test_square_weights_from_the_default_exporter(self):
        self.check_square_layers(True, "val_")

    def test_square_weights_from_the_older_exporter(self):
        self.check_square_layers(False, "onnx::MatMul_")

    def test_a_table_that_was_stored_twice_loads_unless_it_trained_apart(self):
        module, data = Tied(), {"x": tokens(), "labels": tokens()}
        module.layers = nn.ModuleList()
        partita.write_tensors(self.data, data)
        for dynamo in True, False:
            with self.subTest(dynamo=dynamo):
                self.export(module, data["x"], dynamo)
                before = module.embed.weight.clone()
                self.train()
                partita.load_into(module, self.weights, exported=self.model)
                self.assertFalse(torch.equal(module.embed.weight, before))
                self.train("--as-exported")
                with self.assert_refused("copies of 'embed.weight' that trained apart"):
                    partita.load_into(module, self.weights, exported=self.model)

    def test_a_weight_that_was_computed_with_is_not_taken_for_the_weight(self):
        module = Lambda(
            lambda m, x: nn.functional.linear(x, m.fc.weight * 2), fc=nn.Linear(4, 4, bias=False)
        )
        for dynamo in True, False:
            with self.subTest(dynamo=dynamo):
                self.export(module, torch.randn(6, 5, 4), dynamo)
                with self.assert_refused("lacks 'fc.weight'"):
                    partita.load_into(module, self.model)
