"""The families with routed experts, their quantised weights and their adapters, against peers."""

import json
import shutil
import subprocess

import families_test
import peft
import torch
import transformers
from families_test import LENGTH, open_folder, small
from safetensors.torch import load_file, save_file
from support import BATCH, MPIRUN, VOCABULARY, Case
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

ROUTED = ["mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"]
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 8}


class RoutedTest(Case):
    write_config = families_test.FamiliesTest.write_config
    build = families_test.FamiliesTest.build
    make = families_test.FamiliesTest.make
    check = families_test.FamiliesTest.check
    assert_steps_alike = families_test.FamiliesTest.assert_steps_alike

    def setUp(self):
        super().setUp()
        self.model, self.saved = self.folder / "model", self.folder / "saved"
        self.file = self.model / "model.safetensors"
        self.ids, self.labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH))

    def test_routers_and_layers(self):
        three = {"num_hidden_layers": 3}
        eight = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        for family, changes in [
            ("mixtral", {"num_experts": 3, "num_experts_per_tok": 3, "hidden_act": "gelu"}),
            ("mixtral", {"num_experts_per_tok": 1, "norm_topk_prob": False}),
            ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1, 7]} | three),
            ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": None} | three),
            ("deepseek_v2", eight | {"norm_topk_prob": True, "first_k_dense_replace": 0}),
            ("deepseek_v2", eight | {"topk_method": "group_limited_greedy"}),
            ("deepseek_v2", {"routed_scaling_factor": 16.0, "n_shared_experts": 3}),
            ("deepseek_v3", eight | {"n_routed_experts": 12, "first_k_dense_replace": 0}),
            ("deepseek_v3", {"n_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0}),
            ("gpt_oss", {"swiglu_limit": 0.8, "swiglu_alpha": 1.1, "attention_bias": False}),
        ]:
            self.check(family, changes)

    def test_latent_attention(self):
        for family in ["deepseek_v2", "deepseek_v3"]:
            for changes in [
                {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
                {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.9}},
                {"rope_scaling": YARN, "qk_nope_head_dim": 8, "v_head_dim": 8},
            ]:
                self.check(family, changes)

    def test_a_save_has_the_tensors_of_the_folder_in_either_spelling(self):
        for family in ROUTED:
            for fused in [False, True]:
                with self.subTest(family=family, fused=fused):
                    model = self.make(small(family, {}))
                    if fused:
                        save_file(model.state_dict(), self.file)
                    self.assert_steps_alike(model, "--strategy", "random:1", launcher=MPIRUN)
                    self.assertNotIn("warning", self.stderr)
                    saved = load_file(self.saved / "model.safetensors")
                    self.assertEqual(saved.keys(), load_file(self.file).keys())

    def test_globs_take_the_stored_names(self):
        self.make(small("qwen3_moe", {}))
        save_file({"input_ids": self.ids.clone(), "labels": self.labels.clone()}, self.data)
        frozen = ["--freeze", "*.experts.*.down_proj.weight"]
        self.train(*frozen)
        plain = load_file(self.weights)
        self.train(*frozen, "--weight-decay", 0.5, "--no-decay", "*.experts.*.*_proj.weight")
        before = load_file(self.file)
        for name, weight in load_file(self.weights).items():
            self.assertEqual(weight.equal(before[name]), "down_proj" in name, name)
            self.assertEqual(weight.equal(plain[name]), "experts" in name, name)

    def test_adapters_leave_routers_and_routed_experts_alone_and_open_in_peft(self):
        save_file({"input_ids": self.ids.clone(), "labels": self.labels.clone()}, self.data)
        adapter = self.folder / "adapter"
        for family in ["mixtral", "deepseek_v3", "gpt_oss"]:
            with self.subTest(family):
                model = self.make(small(family, {}))
                self.train("--lora", 2, save=adapter)
                self.train("--lora", 2, "--merge", save=self.saved, launcher=MPIRUN)
                linear = {n for n, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
                config = json.loads((adapter / "adapter_config.json").read_text())
                self.assertEqual(set(config["target_modules"]), linear - {"lm_head"})
                merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
                torch.testing.assert_close(
                    open_folder(self.saved).state_dict(), merged.state_dict()
                )

    def assert_widens_as(self, expected, *flags):
        """The step is the same, and the saved folder opens with no quantisation."""
        self.assert_steps_alike(expected, *flags, launcher=MPIRUN)
        self.assertNotIn("warning", self.stderr)
        config = json.loads((self.saved / "config.json").read_text())
        self.assertNotIn("quantization_config", config)

    def dequantized(self, method):
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.model, dtype="float32", quantization_config=method, **families_test.EAGER
        )

    def quantize_to_fp8(self, family, block):
        """Gives the tensors as they are then stored."""
        quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
        config = small(family, {})
        self.make(config)
        self.write_config(config | {"quantization_config": quantization})
        tensors = load_file(self.file)
        for name, weight in list(tensors.items()):
            if "proj" in name:
                grid = [
                    -(-size // length) for size, length in zip(weight.shape, block, strict=True)
                ]
                tensors[name] = (weight * 100).to(torch.float8_e4m3fn)
                tensors[name + "_scale_inv"] = (0.5 + torch.rand(grid)) / 100
        save_file(tensors, self.file)
        return tensors

    def test_fp8_is_widened_as_in_transformers(self):
        for family, block in [("deepseek_v3", [2, 2]), ("qwen3_moe", [2, 2]), ("qwen3", [2, 4])]:
            with self.subTest(family):
                self.quantize_to_fp8(family, block)
                expected = self.dequantized(transformers.FineGrainedFP8Config(dequantize=True))
                self.assert_widens_as(expected, "--strategy", "grid:tp=2")

    def assert_save_is_refused(self, target, reason):
        before = self.file.read_bytes()
        save_file({"input_ids": self.ids.clone()}, self.data)
        job = ["--data", self.data, "--batch", str(BATCH), "--save", target]
        done = subprocess.run(
            ["partita", "train", self.model, *job], capture_output=True, text=True
        )
        self.assertIn(reason, done.stderr)
        self.assertEqual(self.file.read_bytes(), before)

    def test_no_save_destroys_the_layer_that_predicts_further_tokens(self):
        self.make(small("deepseek_v3", {"num_nextn_predict_layers": 1}))
        save_file(load_file(self.file) | {"model.layers.2.enorm.weight": torch.ones(4)}, self.file)
        for target in [self.model, self.file]:
            self.assert_save_is_refused(target, "which this save would lose")

    def test_no_save_leaves_a_config_that_calls_floats_quantized(self):
        self.quantize_to_fp8("qwen3", [2, 4])
        self.assert_save_is_refused(self.file, "still call the weights quantized")

    def test_the_last_blocks_of_fp8_may_be_smaller(self):
        """transformers takes only whole blocks, so it gets each matrix with padding."""
        tensors = self.quantize_to_fp8("deepseek_v3", [4, 5])
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scales, codes = tensors.pop(name), tensors[name.removesuffix("_scale_inv")].float()
            rows, columns = codes.shape
            padded = functional.pad(codes, [0, -columns % 5, 0, -rows % 4])
            widened = Fp8Dequantize(None)._dequantize_one(padded, scales)
            tensors[name.removesuffix("_scale_inv")] = widened[:rows, :columns].contiguous()
        quantized = shutil.copytree(self.model, self.folder / "quantized")
        self.write_config(small("deepseek_v3", {}))
        save_file(tensors, self.file)
        self.assert_widens_as(open_folder(self.model), "--strategy", "fsdp", "--weights", quantized)

    def test_mxfp4_is_widened_as_in_transformers(self):
        config = small("gpt_oss", {"hidden_size": 64, "intermediate_size": 32})
        self.make(config)
        self.write_config(config | {"quantization_config": {"quant_method": "mxfp4"}})
        tensors = load_file(self.file)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            runs = (experts, outputs, inputs // 32)
            tensors[name + "_blocks"] = torch.randint(256, (*runs, 16), dtype=torch.uint8)
            tensors[name + "_scales"] = torch.randint(120, 124, runs, dtype=torch.uint8)
        save_file(tensors, self.file)
        expected = self.dequantized(transformers.Mxfp4Config(dequantize=True))
        self.assert_widens_as(expected, "--strategy", "grid:tp=2")
