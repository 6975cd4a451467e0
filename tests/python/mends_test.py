"""Operators that PyTorch's exporter gets wrong train in partita as they do in PyTorch.

An export takes seconds, so each test is one module, with parameters of its own for every case.
"""

import math
import subprocess

import torch
from safetensors.torch import load_file
from support import Case
from torch import nn
from torch.nn import functional as F

import partita

WEIGHTS = torch.tensor([0.5, 1, 2, 3])


class Cases(nn.Module):
    """A case's gain has the case's value as its gradient."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.shifts = nn.ParameterList(torch.randn(4, 6, 6) for _ in cases)
        self.gains = nn.Parameter(torch.ones(len(cases)))

    def forward(self, x, y):
        results = [case(x + z, y) for case, z in zip(self.cases.values(), self.shifts, strict=True)]
        return torch.stack([uneven_sum(result) for result in results]) @ self.gains


def uneven_sum(x):
    return x.flatten() @ (torch.arange(x.numel()).cos() + 2) if x.dim() else x


def rows(z):
    return z.movedim(1, -1).flatten(0, 2)


def hot(y):
    return (y[:, None] == torch.arange(4)[:, None, None]).float()


def ignoring(y, label):
    return y.masked_fill(y == 1, label)


def odd(y):
    return y[:, None] % 2 == 1


def groups(z, y):
    return y[:, None].expand_as(z)


def tied(z):
    """Whole numbers, through which the gradient passes."""
    return z.detach().round() + (z - z.detach())


def assigned(z, y):
    z = z.clone()
    z[groups(z, y) == 1] = 0.5
    z[:, 1].copy_(z[:, 2, :1] * 2)
    return z


def against_other_rows(z):
    return (z[:, 0, 0] @ z[:, 1, 0].T).fill_diagonal_(-math.inf).logsumexp(1)


class MendsTest(Case):
    def assert_cases(self, **cases):
        """The example has two rows and the batch three, so no mend may hold the batch."""
        module, x, y = Cases(cases), torch.randn(3, 4, 6, 6), torch.randint(4, (3, 6, 6))
        partita.export(module, (x[:2], y[:2]), self.model)
        partita.write_tensors(self.data, {"x": x, "y": y})
        self.run_partita(
            *("train", "--data", self.data, "--batch", 3, "--no-shuffle", "--loss", "model"),
            *("--optimizer", "sgd", "--lr", 1024, "--save", self.weights, "--save-unsound"),
        )
        module(x, y).backward()
        after = load_file(self.weights)
        got = {name: (p.detach() - after[name]) / 1024 for name, p in module.named_parameters()}
        for i, name in enumerate(cases):
            with self.subTest(name):
                torch.testing.assert_close(got["gains"][i], module.gains.grad[i], rtol=1e-4, atol=0)
                want = module.shifts[i].grad
                self.assertLess(torch.dist(got[f"shifts.{i}"], want), 1e-4 * want.norm())

    def test_losses(self):
        self.assert_cases(
            smoothing=lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
            ignore_255=lambda z, y: F.cross_entropy(
                z, ignoring(y, 255), WEIGHTS, ignore_index=255, label_smoothing=0.2
            ),
            soft_targets=lambda z, y: F.cross_entropy(
                z, z.flip(1).softmax(1), WEIGHTS, label_smoothing=0.1
            ),
            unreduced=lambda z, y: F.cross_entropy(rows(z), y.flatten(), reduction="none").mean(),
            unreduced_nll=lambda z, y: F.nll_loss(rows(z), y.flatten(), reduction="none").sum(),
            saturated=lambda z, y: F.binary_cross_entropy(
                (z.abs() * 10).sigmoid(), z.detach() * 0 + 1
            ),
            far_logits=lambda z, y: F.binary_cross_entropy_with_logits(z * 100, hot(y)),
            weighted_l1=lambda z, y: F.l1_loss(z, hot(y), weight=hot(y) + 1),
            gaussian=lambda z, y: F.gaussian_nll_loss(z, hot(y), z.flip(1).relu(), True, 0.1),
            zero_shares=lambda z, y: torch.xlogy(z.relu(), z.flip(1).exp()),
            small=lambda z, y: ((z.abs() * 1e-7).log1p() + (z.abs() * 1e-7).expm1()) * 1e7,
            far_sums=lambda z, y: torch.logaddexp(z * 50, z.flip(1) * 50),
            far_tail=lambda z, y: torch.erfc(z.abs() / 2 + 3).log(),
            angles=lambda z, y: z.atan() + (z.tanh() * 0.9).acos() + z.cosh().log(),
        )

    def test_pools_and_reductions(self):
        self.assert_cases(
            divisor=lambda z, y: F.avg_pool2d(z + 3, (3, 2), (2, 3), (0, 1), True, False, 5),
            adaptive_max=lambda z, y: F.adaptive_max_pool2d(tied(z), (4, 2)),
            adaptive_mean=lambda z, y: F.adaptive_avg_pool3d(z[:, None] + 3, (3, 2, 1)),
            unpool=lambda z, y: F.max_unpool2d(*F.max_pool2d(z, 3, 1, return_indices=True), 3, 1),
            corners=lambda z, y: F.interpolate(z + 3, None, 1.7, "bilinear", align_corners=True),
            no_bias=lambda z, y: F.conv3d(z[:, None] + 3, WEIGHTS.view(1, 1, 1, 2, 2)),
            first_max=lambda z, y: tied(z).max(1)[0],
            running_max=lambda z, y: tied(z).cummax(1)[0],
            early_sums=lambda z, y: (z * 100).logcumsumexp(1),
            products=lambda z, y: z.abs().cumprod(1),
            no_spread=lambda z, y: (z * odd(y)).std(1),
            no_length=lambda z, y: (z * odd(y)).norm(3, 1),
            medians=lambda z, y: z.median(1)[0] + tied(z + 5).median(),
            distances=lambda z, y: torch.cdist(z, z).sum() + F.pdist(z[:, 0, 0]).sum(),
            counts=lambda z, y: z * z * odd(y).cumsum(2) / odd(y).mean(None, dtype=torch.float32),
        )

    def test_masks_and_groups(self):
        self.assert_cases(
            one_less=lambda z, y: z * z * (1.0 - y[:, None] % 2),
            bits=lambda z, y: z * z * ((y - 2 & y.flip(1)) + (y | 4) + ~y)[:, None],
            either=lambda z, y: z * z * (odd(y) + torch.isin(y[:, None], torch.tensor([0]))),
            large=lambda z, y: (
                z * z * (y + 2**25).div(2, rounding_mode="floor")[:, None].sub(2**24)
            ),
            bounds=lambda z, y: tied(z).clamp(-1, 2) + F.relu6(tied(z * 3)),
            assigned=lambda z, y: assigned(z, y).square(),
            scattered=lambda z, y: z.masked_scatter(odd(y), z.flip(1)).square(),
            diagonal=lambda z, y: (z + torch.full((6, 6), -math.inf).triu(1)).diagonal(0, 2, 3) + 3,
            other_rows=lambda z, y: against_other_rows(z).square(),
            mean=lambda z, y: z.scatter_reduce(1, groups(z, y), z + 3, "mean", include_self=False),
            most=lambda z, y: z.scatter_reduce(1, groups(z, y), z, "amax", include_self=False),
            bags=lambda z, y: F.embedding_bag(y[:, 0], z.sum(0)[:, 0] + 3, padding_idx=1),
            no_key=lambda z, y: F.scaled_dot_product_attention(z, z, z + 3, y[:, None] > 2),
            grouped=lambda z, y: F.scaled_dot_product_attention(
                z, z[:, :2], z[:, 2:] + 3, is_causal=True, enable_gqa=True
            ),
        )

    def test_a_label_that_is_neither_a_class_nor_ignored_ends_the_run(self):
        module = Cases({"loss": lambda z, y: F.cross_entropy(z, y, ignore_index=255)})
        x, y = torch.randn(2, 4, 6, 6), torch.full((2, 6, 6), 254)
        partita.export(module, (x, y * 0), self.model, check=False)
        partita.write_tensors(self.data, {"x": x, "y": y})
        line = [
            "partita",
            "train",
            self.model,
            "--data",
            self.data,
            "--batch",
            "2",
            "--loss",
            "model",
        ]
        self.assertRegex(
            subprocess.run(line, capture_output=True, text=True).stderr, "not finite|254"
        )
