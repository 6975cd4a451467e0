"""A converted folder gets all that a family which is built in has."""

import json
import re

import peft
import torch
import transformers
from safetensors.torch import load_file
from shrunk import VOCABULARY, shrunk_model
from support import BATCH, MPIRUN, ROWS, STEPS, Case
from torch.nn import functional

import partita

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

LENGTH = 8


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


class ConvertedFolderTest(Case):
    def convert(self, family, packed=False, **changes):
        self.model = self.folder / family
        shrunk_model(family, **changes).save_pretrained(self.model)
        partita.convert(self.model)
        self.ids, self.labels = torch.randint(3, VOCABULARY, (2, ROWS, LENGTH))
        data = {"input_ids": self.ids, "labels": self.labels}
        if packed:
            data["position_ids"] = (torch.arange(LENGTH) % 5).repeat(ROWS, 1)
        partita.write_tensors(self.data, data)

    def muon_groups(self):
        flags = ("--data", self.data, "--batch", BATCH, "--steps", 1, "--optimizer", "muon")
        self.run_partita("train", *flags)
        return re.findall(r"Of the parameters, .*", self.stderr)[0]

    def test_it_trains_as_the_family_that_is_built_in(self):
        routed = ("--balance-loss", 0.5)
        for family, flags, grid in [
            ("llama", (), "tp=2"),
            ("qwen3_moe", routed, "dp=2,ep=2"),
            ("deepseek_v3", (*routed, "--balance-bias", 0.1), "pp=2"),
            ("gpt_oss", routed, "cp=2"),
        ]:
            with self.subTest(family=family):
                self.convert(family, packed=True)
                losses, weights = self.train(*flags), load_file(self.weights)
                groups = self.muon_groups()
                self.model /= "partita.onnx"
                self.assertEqual(self.muon_groups(), groups)
                got = self.train(*flags, "--strategy", f"grid:{grid}", launcher=MPIRUN)
                torch.testing.assert_close(got, losses, rtol=1e-5, atol=0)
                torch.testing.assert_close(load_file(self.weights), weights, rtol=0, atol=2e-4)

    def test_a_run_resumes_and_goes_on_from_its_saved_folder(self):
        self.convert("olmoe")
        losses, weights = self.train(), load_file(self.weights)
        run = ("--checkpoint", self.folder / "run")
        self.train(*run, "--steps", 1, "--strategy", "grid:dp=2,ep=2", launcher=MPIRUN)
        partita.convert(self.model)
        resumed = self.train(*run, "--resume", "--steps", STEPS, save=self.model)
        torch.testing.assert_close(resumed, losses)
        torch.testing.assert_close(load_file(self.model / "model.safetensors"), weights)
        self.run_partita("inspect", "--batch", BATCH, "--seq", LENGTH)

    def test_peft_opens_its_adapters(self):
        for family in ("gpt_neox", "olmoe"):
            with self.subTest(family=family):
                self.convert(family)
                adapter, merged = (self.folder / f"{family}-{name}" for name in ("lora", "merged"))
                flags = ("--lora", 2)
                self.train(*flags, save=adapter)
                self.train(*flags, "--merge", save=merged)
                adapted = peft.PeftModel.from_pretrained(opened(self.model), adapter).eval()
                with torch.no_grad():
                    logits = adapted(self.ids).logits
                    torch.testing.assert_close(opened(merged)(self.ids).logits, logits)
                    self.assertGreater(
                        torch.dist(opened(self.model)(self.ids).logits, logits), 0.01
                    )
                loss = functional.cross_entropy(logits.flatten(0, 1), self.labels.flatten())
                flags = ("--data", self.data, "--batch", BATCH, "--adapter", adapter)
                self.assertAlmostEqual(self.run_partita("eval", *flags)["loss"], loss.item(), 4)
                self.assertTrue((merged / "partita.onnx").exists())
                config = json.loads((adapter / "adapter_config.json").read_text())
                self.assertEqual(config["task_type"], "CAUSAL_LM")
