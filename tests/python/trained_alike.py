"""Takes one step on a model's folder, in partita and in transformers."""

import json
import shutil
import subprocess

import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

ROWS, LENGTH, RATE = 4, 14, 0.1
_DOCUMENTS = [4, 1, 9]


class Refusal(Exception):
    pass


def _opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()


class Trial:
    """Each comparison raises AssertionError for a wrong value."""

    def __init__(self, model, scratch, launcher=(), flags=()):
        self.model, self.scratch, self.launcher, self.flags = model, scratch, launcher, flags
        self.module = _opened(model)
        vocabulary = self.module.config.get_text_config().vocab_size
        random = torch.Generator().manual_seed(0)
        self.ids, self.labels = torch.randint(vocabulary, (2, ROWS, LENGTH), generator=random)
        self.ids[0, 5:8] = torch.arange(3)  # Any of them may be the padding token.

    def _run(self, command, more_data, *flags):
        data = self.scratch / "data.safetensors"
        save_file({"input_ids": self.ids.clone(), "labels": self.labels.clone()} | more_data, data)
        line = [*self.launcher, "partita", command, self.model, "--data", data, "--batch", ROWS]
        line += ["--threads", 1, "--json", *self.flags, *flags]
        done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
        if done.returncode == 2:
            raise Refusal(done.stderr.strip())
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def _loss(self, documents):
        parts = [x.contiguous() for x in self.ids.split(documents, 1)]
        logits = torch.cat([self.module(input_ids=x, use_cache=False).logits for x in parts], 1)
        return functional.cross_entropy(logits.flatten(0, 1), self.labels.flatten())

    def compare_training(self):
        saved, metrics = self.scratch / "saved", self.scratch / "metrics"
        shutil.rmtree(saved, ignore_errors=True)
        step = ["--steps", 1, "--optimizer", "sgd", "--lr", RATE, "--no-shuffle"]
        self._run("train", {}, *step, "--metrics", metrics, "--save", saved)
        loss = self._loss([LENGTH])
        loss.backward()
        got = json.loads(metrics.read_text().splitlines()[0])["loss"]
        assert abs(got - loss.item()) <= 1e-4 * loss.item(), f"the loss is {got}, not {loss}"
        after = dict(_opened(saved).named_parameters())
        before = dict(self.module.named_parameters())
        wanted = {n: 0 * x if x.grad is None else -RATE * x.grad for n, x in before.items()}
        # Rounding alone moves a weight whose gradient is nearly zero.
        floor = 1e-2 * max(update.norm() for update in wanted.values())
        for name, update in wanted.items():
            error = (after[name] - before[name] - update).norm() / max(update.norm(), floor)
            assert error <= 1e-2, f"the update of {name} is off by {error:.2g} of its size"

    @torch.no_grad()
    def compare_packed_rows(self):
        """Whether partita takes them."""
        positions = torch.cat([torch.arange(length) for length in _DOCUMENTS]).repeat(ROWS, 1)
        try:
            got = self._run("eval", {"position_ids": positions})["loss"]
        except Refusal:
            return False
        want = self._loss(_DOCUMENTS).item()
        assert abs(got - want) <= 1e-4 * want, f"on packed rows the loss is {got}, not {want}"
        return True
