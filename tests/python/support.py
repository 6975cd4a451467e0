"""What the tests share: a scratch folder, the trainer, and PyTorch's own training beside it."""

import copy
import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import partita

BATCH, STEPS, RATE = 6, 3, 0.1
ROWS = BATCH * STEPS
VOCABULARY = 23
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]

torch.set_num_threads(1)


class Lambda(nn.Module):
    """Runs `function(self, x)`, with the given parts as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Tied(nn.Module):
    """A transformer whose linear layers include square ones, and whose head is its embedding."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 8, dropout, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def tokens(length=5):
    """Leaves out the first ids, which models keep for padding."""
    return torch.randint(3, VOCABULARY, (ROWS, length))


def classes(count=3):
    return torch.randint(count, (ROWS,))


def state_of(module):
    return {name: x.clone() for name, x in module.state_dict().items()}


def train_in_pytorch(module, data):
    """Gives a float64 copy after SGD, and the losses on the way."""
    module = copy.deepcopy(module).double()
    if not module.training:
        module.train()
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE)
    losses = []
    for step in range(STEPS):
        batch = {name: x.split(BATCH)[step] for name, x in data.items()}
        labels = batch.pop("labels")
        output = module(**{k: x.double() if x.is_floating_point() else x for k, x in batch.items()})
        loss = functional.cross_entropy(
            getattr(output, "logits", output).flatten(0, -2), labels.flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return module, losses


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "model.onnx"
        self.data = self.folder / "data.safetensors"
        self.weights = self.folder / "weights.safetensors"

    def run_partita(self, command, *flags, launcher=()):
        line = [*launcher, "partita", command, self.model, "--json", *flags]
        done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.stderr = done.stderr
        return json.loads(done.stdout)

    def train(self, *flags, save=None, launcher=()):
        """Gives each step's loss."""
        metrics = self.folder / "metrics"
        self.run_partita(
            *("train", "--data", self.data, "--batch", BATCH, "--no-shuffle", "--threads", 1),
            *("--optimizer", "sgd", "--lr", RATE, "--metrics", metrics),
            *("--save", save or self.weights, *flags),
            launcher=launcher,
        )
        return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]

    def assert_trains_as_in_pytorch(self, module, data, *flags, reference=None, **how):
        """Trains the export in `self.model`, and loads the result into the module."""
        expected, losses = train_in_pytorch(reference or module, data)
        partita.write_tensors(self.data, data)
        torch.testing.assert_close(self.train(*flags, **how), losses, rtol=1e-5, atol=1e-6)
        partita.load_into(module, how.get("save", self.weights))
        floats = [name for name, x in module.state_dict().items() if x.is_floating_point()]
        torch.testing.assert_close(
            {name: module.state_dict()[name].double() for name in floats},
            {name: expected.state_dict()[name] for name in floats},
            rtol=1e-4,
            atol=1e-5,
        )

    def assert_state(self, module, state):
        torch.testing.assert_close(state_of(module), state, rtol=0, atol=0)

    def assert_refused(self, reason):
        return self.assertRaisesRegex(partita.Error, reason)

    def files(self):
        return sorted(path.name for path in self.folder.iterdir())
