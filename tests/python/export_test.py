"""What `export` takes, what it refuses, and what it leaves behind."""

from types import SimpleNamespace
from unittest import mock

import onnx
import torch
from safetensors.torch import load_file, save_file
from support import Case, Lambda, state_of
from torch import nn

import partita


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, linear_1, scale, extras, *more):
        y = self.linear(linear_1 * scale + extras["shift"] + more[0])
        return SimpleNamespace(first=y, second=y.view(len(y), 3)[:, :2])


def two_layers(function):
    return Lambda(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def clamp_unseen(m, x):
    y = m.a(x)
    with torch.no_grad():
        y[:, 0].clamp_(0, 1)
    return y


class ExportTest(Case):
    def export(self, module, example=None, **options):
        example = torch.randn(2, 4) if example is None else example
        partita.export(module, example, self.model, **options)

    def test_inputs_have_the_names_of_arguments_and_an_open_batch(self):
        x = torch.randn(3, 4)
        self.export(Several(), (x, 2.0, {"shift": x}, x), output=lambda result: result.second)
        found = self.run_partita("inspect", "--batch", 7)
        self.assertEqual(
            [(port["name"], port["shape"]) for port in found["inputs"] + found["outputs"]],
            [
                *((name, [7, 4]) for name in ("linear_1", "extras.shift", "more.0")),
                ("output", [7, 2]),
            ],
        )
        self.assertEqual(self.files(), ["model.onnx"])
        self.assertNotIn(__file__.encode(), self.model.read_bytes())

    def test_the_file_is_valid_onnx_and_nodes_are_named_by_module(self):
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.export(Lambda(lambda m, x: m.block(x), block=block))
        onnx.checker.check_model(self.model, full_check=True)
        self.run_partita("plan", "--batch", 2, "--dump", self.folder / "dump")
        self.assertRegex((self.folder / "dump/graph.txt").read_text(), r"(?<!\.)block\.0/linear")

    def test_bfloat16_weights_in_external_data_come_back_as_they_were(self):
        module = nn.Linear(16, 16).bfloat16()
        state = state_of(module)
        with mock.patch("partita._export._MAX_INLINE_BYTES", 0), torch.no_grad():
            self.export(module, torch.randn(2, 16).bfloat16())
        self.assertEqual(self.files(), ["model.onnx", "model.onnx.data"])
        module.reset_parameters()
        partita.load_into(module, self.model)
        self.assert_state(module, state)

        x, labels = torch.randn(6, 16).bfloat16(), torch.arange(6)
        partita.write_tensors(self.data, {"input": x, "labels": labels})
        loss = nn.functional.cross_entropy(module.float()(x.float()), labels).item()
        self.assertAlmostEqual(self.train()[0], loss, places=5)

        (self.folder / "model.onnx.data").unlink()
        with self.assert_refused("keep the file with its external data"):
            partita.load_into(module, self.model)

    def test_bad_examples_are_refused(self):
        x = torch.randn(2, 4)
        for example, reason in [
            ({"images": x}, r"does not fit Several.forward\(linear_1, scale, extras, more\)"),
            ((x, 1, {"shift": x[:1]}, x), r"'extras.shift' is \[1, 4\]"),
            ((x, torch.tensor(1.0), {"shift": x}, x), r"'scale' is \[\]"),
            ((x.numpy(), 1, {"shift": x}, x), "'linear_1' is of type ndarray"),
            (([[1]], 1, {}), "holds no tensor"),
            ((x, 1, {"shift": x}, x), "output is of type SimpleNamespace; say which"),
        ]:
            with self.subTest(reason), self.assert_refused(reason):
                self.export(Several(), example)

    def test_modules_that_would_train_otherwise_are_refused_and_nothing_changes(self):
        shared = two_layers(lambda m, x: m.b(m.a(x)))
        shared.b.weight.data = shared.a.weight.data
        self.model.write_text("old")
        for module, reason in [
            (two_layers(lambda m, x: m.a(x).view(2, 4)), "fixes the batch of 'x' at 2"),
            (two_layers(lambda m, x: m.a(x) if x.sum() > 0 else x), "depends on a tensor's values"),
            (two_layers(lambda m, x: m.a(x) + m.a.bias.data.clamp_(0, 1)), "in place"),
            (two_layers(clamp_unseen), "in place under no_grad"),
            (two_layers(lambda m, x: setattr(m.a.bias, "data", x[0])), "assigns to .data"),
            (shared, "'a.weight' and 'b.weight' share memory"),
            (nn.BatchNorm1d(4, momentum=None), "momentum=None"),
            (nn.InstanceNorm1d(4, track_running_stats=True), "statistics of the InstanceNorm"),
            (nn.Embedding(4, 4, max_norm=1), "max_norm"),
            (nn.LazyLinear(4), "run the module once"),
            (nn.Linear(4, 4, device="meta"), "meta device"),
            (nn.ModuleDict({"it's": nn.Linear(4, 4)}), "quote"),
        ]:
            with self.subTest(reason):
                with self.assert_refused(reason):
                    self.export(module.eval())
                self.assertFalse(any(part.training for part in module.modules()))
        self.assertEqual((self.files(), self.model.read_text()), (["model.onnx"], "old"))

    def test_wrappers_are_taken_off(self):
        module = two_layers(lambda m, x: m.b(m.a(x)))
        module.a.requires_grad_(False)
        self.export(torch.compile(nn.DataParallel(module), backend="eager"))
        found = self.run_partita("inspect")["parameters"]
        self.assertEqual({p["name"] for p in found if p["trained"]}, {"b.weight", "b.bias"})

    def test_the_file_that_the_weights_came_from_is_not_written_over(self):
        module = nn.Linear(4, 4)
        for name, reason in ("w.safetensors", "end the name in .onnx"), ("w", "holds the tensors"):
            self.model = self.folder / name
            save_file(module.state_dict(), self.model)
            before = self.model.read_bytes()
            module.load_state_dict(load_file(self.model), assign=True)
            with self.assert_refused(reason):
                self.export(module)
            self.assertEqual(self.model.read_bytes(), before)

    def test_an_exporter_that_loses_training_mode_is_caught(self):
        with (
            mock.patch("partita._training_ops.translations", dict),
            self.assert_refused("did not keep BatchNorm's training mode"),
        ):
            self.export(nn.BatchNorm1d(4))
        self.assertEqual(self.files(), [])
