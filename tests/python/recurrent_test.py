"""Converted models with recurrent layers."""

import json
from collections import Counter

import onnx_ir as ir
import torch
import transformers
from shrunk import shrunk_model
from support import MPIRUN, Case
from trained_alike import Trial
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import SqrtBoundDerivative

import partita
from partita._convert.recurrent import _with_own_slope
from partita._convert.sizes import LONGEST

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# One family for each function that is replaced, with the operator that it becomes.
SCANS = {
    "qwen3_next": "LinearAttention",
    "kimi_linear": "LinearAttention",
    "mamba2": "LinearAttention",
    "mamba": "SelectiveScan",
    "recurrent_gemma": "SelectiveScan",
}


class RecurrentTest(Case):
    def converted(self, family):
        model = self.folder / family
        shrunk_model(family).save_pretrained(model)
        return model, ir.load(partita.convert(model))

    def test_each_scan_trains_at_any_length_and_on_packed_rows(self):
        for family, scan in SCANS.items():
            with self.subTest(family=family):
                model, written = self.converted(family)
                notes = json.loads(written.metadata_props["partita.model"])
                self.assertEqual(notes["sequences"], [2, LONGEST])
                counts = Counter(node.op_type for node in written.graph)
                self.assertGreater(counts[scan], 0)
                self.assertEqual(counts["CausalConv"], counts[scan])
                trial = Trial(model, self.folder, MPIRUN)
                trial.compare_training()
                self.assertTrue(trial.compare_packed_rows())

    def test_heads_and_sequences_may_be_split(self):
        for family in "qwen3_next", "mamba2":
            model, _ = self.converted(family)
            for grid in "tp=2", "cp=2":
                with self.subTest(family=family, grid=grid):
                    Trial(
                        model, self.folder, MPIRUN, [f"--strategy=grid:{grid}"]
                    ).compare_training()

    def test_a_root_keeps_its_bounded_gradient(self):
        x = torch.tensor([0, 1e-9, 0.3], requires_grad=True)
        got, want = _with_own_slope(SqrtBoundDerivative, x), SqrtBoundDerivative.apply(x)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
