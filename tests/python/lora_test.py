"""Adapters against PEFT itself: training, both ways through its folders, and merging."""

import copy
import json
import warnings

import families_test
import peft
import torch
from families_test import open_folder, small
from safetensors.torch import load_file, save_file
from support import BATCH, MPIRUN, ROWS, VOCABULARY, Case, Tied, tokens, train_in_pytorch

import partita


def adapters_of(model):
    return {
        name.replace(".default", ""): weight.detach().float()
        for name, weight in model.named_parameters()
        if ".lora_" in name and "vision" not in name
    }


class LoraTest(Case):
    write_config = families_test.FamiliesTest.write_config
    build = families_test.FamiliesTest.build
    make = families_test.FamiliesTest.make

    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings(action="ignore"))
        self.model, self.start, self.saved = (self.folder / x for x in ("model", "start", "saved"))
        self.rows = dict(
            zip(["input_ids", "labels"], torch.randint(VOCABULARY, (2, ROWS, 7)), strict=True)
        )
        save_file({name: x.clone() for name, x in self.rows.items()}, self.data)

    def base(self, family, **changes):
        if family == "gpt2":
            changes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.make(small(family, changes))
        return open_folder(self.model)

    def assert_trains_as_peft(self, base, **settings):
        config = peft.LoraConfig(task_type="CAUSAL_LM", **({"r": 3, "lora_alpha": 5} | settings))
        adapted = peft.get_peft_model(copy.deepcopy(base), config)
        for name, weight in adapted.named_parameters():
            if "lora_B" in name and "vision" not in name:
                torch.nn.init.normal_(weight, std=0.1)
        adapted.save_pretrained(self.start)
        expected, losses = train_in_pytorch(adapted, self.rows)
        ours = self.train("--adapter", self.start, save=self.saved, launcher=MPIRUN)
        torch.testing.assert_close(ours, losses, rtol=1e-4, atol=1e-5)
        opened = peft.PeftModel.from_pretrained(copy.deepcopy(base), self.saved)
        self.assertEqual(
            load_file(self.saved / "adapter_model.safetensors").keys(), adapters_of(opened).keys()
        )
        torch.testing.assert_close(adapters_of(opened), adapters_of(expected), rtol=1e-3, atol=1e-4)
        ids = self.rows["input_ids"]
        torch.testing.assert_close(
            opened(input_ids=ids).logits.double(),
            expected(input_ids=ids).logits,
            rtol=1e-3,
            atol=1e-3,
        )

    def test_families_train_as_in_peft(self):
        for family in ["gpt2", "phi3", "gemma3"]:
            with self.subTest(family):
                self.assert_trains_as_peft(self.base(family), target_modules="all-linear")

    def test_settings_are_followed(self):
        base = self.base("qwen2", tie_word_embeddings=True)
        for settings in [
            {"target_modules": r".*\.1\..*(q|up)_proj", "use_rslora": True},
            {"target_modules": ["v_proj", "lm_head"], "init_lora_weights": "gaussian"},
            {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
            {
                "target_modules": ["q_proj", "o_proj", "gate_proj"],
                "exclude_modules": ["layers.0.mlp.gate_proj"],
                "rank_pattern": {"q_proj": 1, "^model.layers.1.self_attn.o_proj": 5},
                "alpha_pattern": {r"1\.mlp.*": 0.5},
            },
        ]:
            with self.subTest(settings):
                self.assert_trains_as_peft(base, **settings)

    def test_new_adapters_open_in_peft_and_merge_as_there(self):
        for family in ["gpt2", "llama"]:
            with self.subTest(family):
                self.base(family)
                job = ["--lora", 4, "--lora-alpha", 6, "--lora-dropout", 0.1]
                self.train(*job, save=self.saved)
                self.train(*job, "--merge", save=self.start)
                opened = peft.AutoPeftModelForCausalLM.from_pretrained(self.saved)
                config = opened.peft_config["default"]
                self.assertEqual((config.r, config.lora_alpha, config.lora_dropout), (4, 6, 0.1))
                every = peft.LoraConfig(target_modules="all-linear")
                theirs = peft.get_peft_model(open_folder(self.model), every)
                self.assertEqual(adapters_of(opened).keys(), adapters_of(theirs).keys())
                self.assertTrue(all(weight.any() for weight in adapters_of(opened).values()))

                logits = opened(input_ids=self.rows["input_ids"]).logits
                loss = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), self.rows["labels"].flatten()
                )
                flags = ["--data", self.data, "--batch", BATCH, "--adapter", self.saved]
                self.assertAlmostEqual(self.run_partita("eval", *flags)["loss"], loss.item(), 4)
                torch.testing.assert_close(
                    open_folder(self.start).state_dict(), opened.merge_and_unload().state_dict()
                )

    def test_an_export_gets_adapters_too(self):
        self.model = self.folder / "model.onnx"
        module, ids = Tied(), tokens()
        partita.export(module, ids[:1], self.model)
        partita.write_tensors(self.data, {"ids": ids, "labels": tokens()})
        job = ["--lora", 2, "--lora-targets", "linear1,linear2"]
        self.train(*job, save=self.saved)
        self.train(*job, "--merge", save=self.folder / "merged.onnx")
        config = json.loads((self.saved / "adapter_config.json").read_text())
        self.assertEqual(len(config["target_modules"]), 4)
        expected = peft.PeftModel.from_pretrained(copy.deepcopy(module), self.saved)
        before = module.layers[0].linear1.weight.clone()
        partita.load_into(module, self.folder / "merged.onnx")
        self.assertFalse(module.layers[0].linear1.weight.equal(before))
        torch.testing.assert_close(module.state_dict(), expected.merge_and_unload().state_dict())
