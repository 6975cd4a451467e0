"""Each family that partita builds from a config, against transformers."""

import functools
import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import BATCH, MPIRUN, RATE, VOCABULARY, Case
from torch import nn
from torch.nn import functional

type Settings = dict[str, Any]

LENGTH = 12
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_attention_heads": 2}
# What a decoder needs besides, since the defaults suit large ones.
DECODER_SIZES = {"intermediate_size": 12, "num_key_value_heads": 1, "head_dim": 8}
# For the families that have these keys.
ROUTED_SIZES = {
    **{"num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 6, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    **{"q_lora_rank": 6, "kv_lora_rank": 10},
    **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 6},
}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
TOWER = {
    "vision_config": {
        **{"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1},
        **{"num_hidden_layers": 1, "image_size": 4, "patch_size": 2},
    },
    "mm_tokens_per_image": 1,
}
LONGROPE = {"short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 8]}
SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.cache
def defaults_of(family: str) -> transformers.PreTrainedConfig:
    return transformers.AutoConfig.for_model(family)


def has_tower(family: str) -> bool:
    return hasattr(defaults_of(family), "vision_config")


def is_rotary(family: str) -> bool:
    return hasattr(defaults_of(family).get_text_config(), "rope_parameters")


def is_latent(family: str) -> bool:
    return hasattr(defaults_of(family), "kv_lora_rank")


def config_of(family: str, text: Settings) -> Settings:
    if not has_tower(family):
        return {"model_type": family} | text
    head = {key: text[key] for key in ["tie_word_embeddings"] if key in text}
    return {"model_type": family, "text_config": text} | head | TOWER


def small(family: str, changes: Settings) -> Settings:
    sizes = SIZES | {"num_hidden_layers": 2} | (DECODER_SIZES if is_rotary(family) else {})
    if (defaults_of(family).get_text_config().pad_token_id or 0) >= VOCABULARY:
        sizes["pad_token_id"] = 1
    known = defaults_of(family).to_dict()
    sizes |= {key: value for key, value in ROUTED_SIZES.items() if key in known}
    if is_latent(family):
        # transformers runs it with no other values.
        changes = changes | {"num_key_value_heads": 2, "head_dim": sizes["qk_rope_head_dim"]}
    return config_of(family, sizes | changes)


def open_folder(folder: Path, dtype: str = "auto") -> nn.Module:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **EAGER
    )
    assert not any(report.values()), report
    return model


class FamiliesTest(Case):
    def setUp(self) -> None:
        super().setUp()
        self.model = self.folder / "model"
        self.saved = self.folder / "saved"
        self.ids, self.labels = torch.randint(VOCABULARY, (2, BATCH, LENGTH))
        self.ids[0, :3] = torch.arange(3)  # Any of them may be the padding token.

    def families(self, rotary: bool = False) -> list[str]:
        """The rows of partita's table, which it lists when it is given another type."""
        self.write_config({"model_type": "unheard_of"})
        listed = re.findall(r"partita builds (.*);", self.refusal())[0].split(", ")
        self.assertIn("llama", listed)
        return [family for family in listed if is_rotary(family) or not rotary]

    def write_config(self, config: Settings) -> None:
        self.model.mkdir(exist_ok=True)
        (self.model / "config.json").write_text(json.dumps(config))

    def refusal(self, length: int = LENGTH) -> str:
        line = ["partita", "inspect", str(self.model), "--batch", "1", "--seq", str(length)]
        done = subprocess.run(line, capture_output=True, text=True)
        return done.stderr if done.returncode else ""

    def build(self, config: Settings) -> nn.Module:
        """The config reaches transformers as a file, with its keys spelt as they are here."""
        shutil.rmtree(self.model, ignore_errors=True)
        self.write_config(config)
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(self.model), **EAGER
        )
        with torch.no_grad():
            biases = [x for name, x in model.named_buffers() if "correction_bias" in name]
            for weight in [*model.parameters(), *biases]:
                weight += 0.3 * torch.randn_like(weight)
        return model.eval()

    def make(self, config: Settings) -> nn.Module:
        model = self.build(config)
        model.save_pretrained(self.model)
        self.write_config(config)
        return model

    def assert_steps_alike(
        self, model: nn.Module, *flags: str, marks: Any = None, logits_of: Any = None, **how: Any
    ) -> nn.Module:
        """Compares the loss and the gradients of one step, and gives what partita saved."""
        tensors = {"input_ids": self.ids.clone(), "labels": self.labels.clone()}
        save_file(tensors | (marks or {}), self.data)
        losses = self.train("--dropout", 0, *flags, save=self.saved, **how)
        if marks:
            real = marks["attention_mask"].bool()
            loss = functional.cross_entropy(logits_of(model), self.labels[real])
        else:
            logits = model(self.ids).logits
            loss = functional.cross_entropy(logits.flatten(0, 1), self.labels.flatten())
        model.zero_grad()
        loss.backward()
        torch.testing.assert_close(losses, [loss.item()], rtol=1e-5, atol=0)
        trained = open_folder(self.saved)
        before, after = dict(model.named_parameters()), dict(trained.named_parameters())
        torch.testing.assert_close(
            {name: (before[name] - weight).detach() / RATE for name, weight in after.items()},
            {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in before.items()},
            rtol=1e-4,
            atol=1e-5,
        )
        return trained

    def check(self, family: str, changes: Settings) -> None:
        with self.subTest(family=family, changes=changes):
            self.assert_steps_alike(self.make(small(family, changes)))

    def test_each_family_trains_when_split_and_saves_a_folder_with_equal_logits(self) -> None:
        for family in self.families():
            with self.subTest(family):
                model = self.make(small(family, {}))
                model.config.save_pretrained(self.model)  # With all keys, as they are spelt today.
                split = ("--strategy", "grid:tp=2")
                trained = self.assert_steps_alike(model, *split, launcher=MPIRUN)
                shutil.rmtree(self.model)
                self.saved.rename(self.model)
                outputs = self.folder / "outputs.safetensors"
                self.run_partita(
                    "eval", "--data", self.data, "--batch", BATCH, "--outputs", outputs
                )
                torch.testing.assert_close(load_file(outputs)["logits"], trained(self.ids).logits)

    def test_each_family_has_the_defaults_of_transformers(self) -> None:
        def fingerprint(config: Settings) -> str:
            self.write_config(config)
            plan = self.folder / "plan"
            self.run_partita(
                *("plan", "--batch", 1, "--seq", 8, "--devices", 1, "--strategy", "data"),
                *("--memory-limit", "100000GB", "-o", plan),
            )
            return re.findall(r"model_fingerprint: .*", plan.read_text())[0]

        for family in self.families():
            with self.subTest(family):
                whole = defaults_of(family).get_text_config().to_dict()
                # With this the fingerprint shows the number of positions too.
                scaling = {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}
                given = scaling | ({"num_experts_per_tok": 2} if family == "deepseek_v2" else {})
                self.assertEqual(
                    fingerprint(config_of(family, given)),
                    fingerprint(config_of(family, whole | given)),
                )

    def test_each_family_heeds_the_keys_that_transformers_does_and_no_others(self) -> None:
        for family in self.families(rotary=True):
            self.check(family, {})
            changes = {
                **{"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
                **{"hidden_act": "relu", "hidden_activation": "gelu", "pad_token_id": 2},
                **{"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
                **{"num_key_value_heads": 2, "head_dim": 6, "query_pre_attn_scalar": 3},
                **{"rope_theta": 30.0, "rope_local_base_freq": 7.0},
                "tie_word_embeddings": not defaults_of(family).tie_word_embeddings,
            }
            self.check(family, changes)

    def test_null_is_not_the_default(self) -> None:
        self.check("gemma2", {"final_logit_softcapping": None, "pad_token_id": None})
        self.check("qwen2", {"num_key_value_heads": None})

    def test_rotary_types_in_both_spellings(self) -> None:
        for kind, positions, keys in [
            ("linear", 64, {"factor": 3.0}),
            ("llama3", 64, {"factor": 4.0, "low_freq_factor": 1, "high_freq_factor": 4}),
            ("dynamic", 64, {"factor": 2.0}),
            ("dynamic", 5, {"factor": 2.0}),
            ("yarn", 256, {"factor": 4.0}),
            ("yarn", 256, {"factor": None, ORIGINAL: 64, "beta_fast": 4, "truncate": False}),
            ("yarn", 256, {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 3}),
            ("yarn", 4, {"factor": 0.5, "attention_factor": 1.5, "beta_fast": None}),
            ("longrope", 64, LONGROPE | {ORIGINAL: LENGTH}),
            ("longrope", 64, LONGROPE | {ORIGINAL: LENGTH - 1, "factor": 3.0}),
            ("longrope", 64, LONGROPE | {"attention_factor": 0.7}),
        ]:
            base, length = {"rope_theta": 50.0}, {"max_position_embeddings": positions}
            self.check("llama", length | base | {"rope_scaling": keys | {"type": kind}})
            self.check("llama", length | {"rope_parameters": keys | base | {"rope_type": kind}})

    def test_the_original_length_may_stand_beside_the_rotary_keys(self) -> None:
        scaling = LONGROPE | {"rope_type": "longrope", ORIGINAL: 32}
        lengths = {ORIGINAL: 8, "max_position_embeddings": 64}
        for family in self.families(rotary=True):
            self.check(family, lengths | {"rope_scaling": scaling, "sliding_window_pattern": 2})
        self.check("phi3", {"rope_scaling": scaling, "max_position_embeddings": 8192})

    def test_phi3_turns_a_part_of_each_head(self) -> None:
        share = {"partial_rotary_factor": 0.75}
        factors = {key: values[:3] for key, values in LONGROPE.items()}
        self.check("phi3", {"rope_parameters": {"rope_type": "default"} | share})
        self.check("phi3", {"partial_rotary_factor": 0.5})
        for kind in ["su", "yarn"]:
            self.check("phi3", share | {"rope_scaling": factors | {"type": kind}, ORIGINAL: 8})

    def test_gemma3_has_a_rotary_embedding_for_each_type_of_layer(self) -> None:
        linear = {"rope_type": "linear", "factor": 8.0}
        yarn = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "truncate": False}
        for changes in [
            {},
            {"rope_theta": 40.0, "rope_local_base_freq": 5.0, "rope_scaling": linear},
            {"rope_parameters": {FULL: linear, SLIDING: yarn | {"rope_theta": 50.0}}},
            {"rope_parameters": {FULL: {"rope_theta": 9.0}}, "rope_scaling": linear},
        ]:
            self.check("gemma3_text", changes | {"layer_types": [SLIDING, FULL]})

    def test_each_family_has_its_window_in_the_layers_where_transformers_has_it(self) -> None:
        window = {"sliding_window": 3}
        switched_on = window | {"use_sliding_window": True}
        for family in self.families(rotary=True):
            if not hasattr(defaults_of(family).get_text_config(), "sliding_window"):
                continue
            for changes in [
                window,
                window | {"sliding_window_pattern": 1, "max_window_layers": 0},
                switched_on | {"max_window_layers": 1},
                switched_on | {"max_window_layers": 2},
                switched_on | {"layer_types": [FULL, FULL], "max_window_layers": 0},
                switched_on | {"layer_types": [FULL, SLIDING]},
            ]:
                self.check(family, changes)

    def test_each_family_keeps_documents_apart_under_a_plan_made_without_them(self) -> None:
        # A row's documents, as their first place and their positions. The rest is padding.
        rows = [
            [(0, [0, 1, 2, 3, 4]), (5, [0]), (6, [0, 1, 2, 3, 4, 5])],
            [(4, [0, 1, 2, 3, 4, 5, 6, 7])],
            [(0, [20, 21, 25, 26, 40]), (5, [0, 1, 2])],
        ]
        rows += [[(0, list(range(LENGTH)))]] * (BATCH - len(rows))
        mask, positions = torch.zeros(2, BATCH, LENGTH, dtype=torch.int32)
        for row, documents in enumerate(rows):
            for start, places in documents:
                mask[row, start : start + len(places)] = 1
                positions[row, start : start + len(places)] = torch.tensor(places)

        def logits_of(model: nn.Module) -> torch.Tensor:
            alone = [
                model(
                    self.ids[row : row + 1, start : start + len(places)],
                    position_ids=torch.tensor([places]),
                    attention_mask=torch.ones(1, len(places)),
                ).logits[0]
                for row, documents in enumerate(rows)
                for start, places in documents
            ]
            return torch.cat(alone)

        plan = self.folder / "plan"
        marks = {"attention_mask": mask, "position_ids": positions.clone()}
        for family in self.families():
            with self.subTest(family):
                windowed = hasattr(defaults_of(family).get_text_config(), "sliding_window")
                model = self.make(small(family, {"sliding_window": 3} if windowed else {}))
                self.run_partita(
                    *("plan", "--batch", BATCH, "--seq", LENGTH, "--devices", 2, "--dropout", 0),
                    *("--strategy", "grid:cp=2", "-o", plan),
                )
                self.assert_steps_alike(
                    model, "--plan", str(plan), marks=marks, logits_of=logits_of, launcher=MPIRUN
                )

    def test_no_save_replaces_a_vision_tower_by_nothing(self) -> None:
        self.make(small("gemma3", {}))
        weights = self.model / "model.safetensors"
        before = weights.read_bytes()
        save_file({"input_ids": self.ids.clone(), "labels": self.labels.clone()}, self.data)
        self.saved.mkdir()
        shutil.copy(self.model / "config.json", self.saved)
        job = ["--data", self.data, "--batch", str(BATCH), "--steps", "1"]
        for target in [weights, self.model]:
            words = [self.saved, "--weights", self.model, "--save", target]
            done = subprocess.run(
                ["partita", "train", *words, *job], capture_output=True, text=True
            )
            self.assertIn("it holds a vision tower", done.stderr)
            self.assertEqual(weights.read_bytes(), before)

    def test_a_vision_tower_is_saved_as_it_was(self) -> None:
        published = {"model.language_model": "language_model.model", "model.": ""}
        for tied in [True, False]:
            for spelling in [{}, published | {"lm_head": "language_model.lm_head"}]:
                with self.subTest(tied=tied, spelling=spelling):
                    model = self.make(small("gemma3", {"tie_word_embeddings": tied}))
                    model.bfloat16()
                    stored = {}
                    for name, weight in model.named_parameters():
                        old = next(filter(name.startswith, spelling), "")
                        stored[spelling.get(old, "") + name.removeprefix(old)] = weight.detach()
                    save_file(stored, self.model / "model.safetensors")
                    self.assert_steps_alike(open_folder(self.model, "float32"))
                    self.assertNotIn("warning", self.stderr)
                    saved = load_file(self.saved / "model.safetensors")
                    self.assertEqual(saved.keys(), stored.keys())
                    self.train("--dropout", 0)
                    torch.testing.assert_close(load_file(self.weights), saved, rtol=0, atol=0)
                    for name in stored:
                        if "vision" in name or "projector" in name:
                            torch.testing.assert_close(saved[name], stored[name], rtol=0, atol=0)
