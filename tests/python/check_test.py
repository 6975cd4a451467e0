"""`export` runs the graph and the module, refuses a difference, and takes rounding for none."""

import os
import random
from unittest import mock

import numpy as np
import torch
from support import Case, Lambda, state_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import partita
from partita._check import verdict
from partita._mends import registry


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def between_layers(function, **parts):
    inner = Lambda(function, **parts)
    return nn.Sequential(nn.Linear(4, 4), inner, nn.Linear(4, 4))


def without_partita():
    return mock.patch.dict(os.environ, PATH="")


def unmended():
    return mock.patch.dict(registry._MENDS, clear=True)


class CheckTest(Case):
    def assert_export_refused(self, module, reason, **options):
        self.model.write_text("old")
        with self.subTest(reason), self.assert_refused(reason):
            partita.export(module, torch.randn(2, 4), self.model, **options)
        self.assertEqual((self.files(), self.model.read_text()), (["model.onnx"], "old"))

    def test_the_first_operator_that_differs_is_named_without_partita(self):
        def pooled(m, x):
            return functional.avg_pool2d(x.view(-1, 1, 2, 2), 1, divisor_override=2).flatten(1)

        # Its zeros would hide the gradient before it.
        bounded = between_layers(lambda m, x: (x - x.detach()).clamp(0, 1) + x.sin())
        nn.init.zeros_(bounded[2].weight)
        with unmended(), without_partita():
            self.assert_export_refused(
                between_layers(pooled),
                r"output is off by .* the result of aten.avg_pool2d in '1' \(.*\.py, line \d+\)",
            )
            self.assert_export_refused(
                bounded, "the gradient of '0.weight' is off .* the gradient of aten.clamp in '1'"
            )

    def test_what_partita_alone_computes_otherwise_is_named(self):
        # PyTorch gives each write to a place its gradient, and partita only the last.
        module = between_layers(lambda m, x: x.scatter(1, (x * 0).long(), x.sin()).tanh())
        self.assert_export_refused(module, "partita would not train .* is aten.scatter in '1'")

    def test_what_a_graph_cannot_hold_is_refused(self):
        def counting(m, x):
            m.calls += 1
            return x * m.calls

        for function, reason in [
            (lambda m, x: Reversed.apply(x), "the gradient of .* cannot hold 'ReversedBackward'"),
            (lambda m, x: x + m.seen.add_(x.detach().mean(0)), "updates '1.seen'"),
            (counting, "another output each time that it runs"),
            (lambda m, x: x * (2 if len(x) > 100 else 3), "for 2 rows and another for 101"),
            (lambda m, x: x * (2 if len(x) % 2 else 3), "for 2 rows and another for 3"),
            (lambda m, x: x * (2 if len(x) > 1 else 3), "for 2 rows and another for 1,"),
            (lambda m, x: x * x[x > 0].mean(), "aten.index in '1' .* depends on the data"),
            (lambda m, x: x + torch.randn_like(x), "no operator RandomNormalLike"),
            (lambda m, x: x[:, x.detach().abs().long()[0] + 9], "fails on the example"),
        ]:
            module = between_layers(function, seen=nn.Buffer(torch.zeros(4)), calls=0)
            self.assert_export_refused(module, reason)
            self.assertFalse(module[1].seen.any() or module[1].calls)
        module = between_layers(lambda m, x: Doubled.apply(x))
        self.assert_export_refused(module, "'DoubledBackward', and no check shows", check=False)

    def test_a_right_export_passes_and_leaves_no_mark(self):
        def forward(m, x):
            assert len(x) < 1000
            m.history.append(random.random() + np.random.rand())
            m.last = checkpoint(m.inner, Doubled.apply(x), use_reentrant=True)
            return m.last

        def random_states():
            return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]

        # One row is given twice, so these see no variance and magnify rounding.
        norms = [part for _ in range(2) for part in (nn.BatchNorm1d(4), nn.Linear(4, 4), nn.ReLU())]
        for dtype in torch.float32, torch.bfloat16:
            inner = nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
            module = nn.Sequential(*norms, between_layers(forward, inner=inner, history=[]))
            x = torch.randn(1, 4, dtype=dtype)
            state, before = state_of(module.to(dtype)), random_states()
            # As torchrun leaves them.
            with mock.patch.dict(os.environ, WORLD_SIZE="2", RANK="1", TORCHELASTIC_RUN_ID="job"):
                partita.export(module, x, self.model)
            np.testing.assert_equal(random_states(), before)
            self.assert_state(module, state)
            self.assertEqual((module[-1][1].history, hasattr(module[-1][1], "last")), ([], False))
            self.assertEqual({parameter.grad for parameter in module.parameters()}, {None})
        trained = {p["name"] for p in self.run_partita("inspect")["parameters"] if p["trained"]}
        self.assertEqual(trained, {name for name, _ in module.named_parameters()})

    def test_a_deep_model_passes_though_the_checks_step_ruins_it(self):
        layers = [part for _ in range(8) for part in (nn.Linear(16, 16), nn.ReLU())]
        partita.export(nn.Sequential(*layers, nn.Linear(16, 4)), torch.randn(4, 16), self.model)
        self.assertEqual(len(self.run_partita("inspect")["parameters"]), 18)

    def test_labels_that_repeat_the_example_are_checked_as_they_are(self):
        class Causal(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

            def forward(self, input_ids, labels):
                x = self.table(input_ids)[:, None]
                x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0]
                return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

        ids = torch.randint(20, (2, 6))
        partita.export(Causal(), (ids, ids.clone()), self.model)
        self.assertEqual(len(self.run_partita("inspect")["parameters"]), 3)

    def test_a_large_model_has_two_rows_and_its_last_gradients_compared(self):
        module = nn.Sequential(*(nn.Linear(32, 32) for _ in range(7)))
        with (
            mock.patch("partita._check.trial._LEAST_BUDGET", 0),
            mock.patch.object(verdict, "take_step", wraps=verdict.take_step) as step,
        ):
            partita.export(module, torch.randn(64, 32), self.model)
        trial = step.call_args.args[2]
        self.assertEqual(len(trial.inputs["input"]), 2)
        self.assertEqual(set(trial.watched), {"5.weight", "5.bias", "6.weight", "6.bias"})

    def test_weights_are_written_as_they_are_in_training(self):
        class Merging(nn.Linear):
            """Keeps an adapter merged into its weight while it is in eval mode."""

            def train(self, mode=True):
                self.weight.data += int(self.training) - int(mode)
                return super().train(mode)

        module = Merging(4, 4)
        nn.init.constant_(module.weight, 2)
        partita.export(module.eval(), torch.randn(2, 4), self.model)
        self.assertEqual(module.weight.unique().tolist(), [3])
        partita.load_into(module, self.model)
        self.assertEqual(module.weight.unique().tolist(), [2])
