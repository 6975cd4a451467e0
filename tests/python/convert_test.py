"""`partita.convert`: its tracer, what it finds out about a model, and what it refuses."""

import contextlib
import io
import json
import math
import shutil
from unittest import mock

import onnx_ir as ir
import torch
import transformers
from safetensors.torch import load_file, save_file
from shrunk import POSITIONS, VOCABULARY, shrunk_model
from support import MPIRUN, Case
from torch.nn import functional
from trained_alike import Trial

import partita
from partita.__main__ import main
from partita._convert import model as skeletons
from partita._convert.dispatch import recorded_calls
from partita._convert.lowerings import LOWERINGS
from partita._convert.recorder import RECORDING, Recording, Traced, read
from partita._convert.run import run
from partita._convert.sizes import LONGEST, Sizes
from partita._convert.tokens import unmerge_tokens
from partita._convert.values import IDS, PARAMETER, Value
from partita._convert.writer import write_graph

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

WIDTH = 6


def written_through_views(x):
    y = x.clone()
    first = y[:, :, :2]
    y.transpose(1, 2)[:, 1::2] *= 3
    y[:, 1:, 0] = x[:, :-1, 1]
    y.view(-1, WIDTH)[:, 5].add_(1)
    return torch.cat([y, first], -1)


def changed_without_gradient(x):
    y = x * 2
    with torch.no_grad():
        scale = y.abs().amax(-1, keepdim=True)
        y.clamp_(-1, 1)
    return y * scale


def routed(x):
    tokens = x.reshape(-1, WIDTH)
    best, ids = tokens.softmax(-1).topk(2, dim=1)
    spread = torch.zeros_like(tokens).scatter(1, ids, best) + tokens.mean(0)
    return spread.view_as(x)


def looped_over_experts(x):
    tokens = x.flatten(0, 1)
    gates, ids = tokens.topk(2)
    chosen, total = functional.one_hot(ids, WIDTH + 1).permute(2, 1, 0), torch.zeros_like(tokens)
    for (expert,) in (chosen.sum((1, 2)) > 0).nonzero():
        choices, rows = torch.where(chosen[expert])
        total.index_add_(
            0,
            rows,
            tokens[rows, int(expert), None].exp().expand(-1, WIDTH) * gates[rows, choices, None],
        )
    return total.view_as(x)


def rotated(x):
    angles = torch.arange(x.shape[1])[:, None] * torch.tensor([1, 0.1, 0.01])
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * turns[None])


def put(x):
    y = x.clone()
    y[torch.arange(len(x))[:, None], :, torch.tensor([4, 1])] = x[:, :, :2].mT
    y[y > 1] = 0
    return y


def places(x):
    return torch.arange(x.shape[1])


# Each takes floats of [batch, sequence, WIDTH].
EXPRESSIONS = [
    *(written_through_views, changed_without_gradient, routed, looped_over_experts, rotated, put),
    lambda x: x[:, -3:] + x[:, ::2].sum(1, keepdim=True),
    lambda x: x.topk(min(5, x.shape[1]), dim=1).values,
    lambda x: functional.pad(x, (0, 0, 0, -x.shape[1] % 4), value=2).unflatten(1, (-1, 4)),
    lambda x: x[:, : math.ceil(x.shape[1] / 2)].repeat(1, 2, 1).repeat_interleave(2, -1),
    lambda x: x * ((places(x) - 4) // 3 + (places(x) - 4) % 3)[:, None] / x.shape[1],
    lambda x: x.cummax(1).values + x.cumsum(1) + x.flip(1) + x.roll(1, 2),
    lambda x: x * (torch.tensor(0.37)[None].bfloat16() * (places(x) * 37))[:, None].float(),
    lambda x: x * (places(x) * 0.37 - 2).half().float()[:, None] * 100,
    lambda x: x.unfold(1, 3, 2) * x.var(-1).std() + x.norm(),
    lambda x: x * torch.searchsorted(places(x) - 2, (x[..., 0] * 4).long())[..., None],
    lambda x: x * torch.bucketize(x.detach(), torch.tensor([-1.0, 0, 1]), right=True),
    lambda x: torch.einsum("...sd,...td->...st", x, x[:1]).tril(-1),
    lambda x: x[:, torch.tensor([[0], [2]]), torch.tensor([1, -1, 3])],
    lambda x: functional.conv1d(x.mT, torch.ones(WIDTH, 1, 3), padding=2, groups=WIDTH),
    lambda x: functional.softplus(x, 2, 1) + functional.logsigmoid(x) + x.max(-1, True)[0],
    lambda x: (
        functional.rms_norm(x, (WIDTH,)) + functional.group_norm(x.mT, 2).mT + x.abs().log1p()
    ),
]


class TracerTest(Case):
    def trace(self, function):
        recording = Recording(sizes := Sizes(19))
        self.addCleanup(RECORDING.reset, RECORDING.set(recording))
        with recorded_calls():
            notes = {"name": "table", "trained": True}
            self.table = Traced(Value(PARAMETER, (), (200, WIDTH), torch.float32, "", notes))
            result = read(function(self.table[recording.input(IDS)]))
        return result, sizes

    def test_a_trace_holds_at_other_sizes(self):
        for index, function in enumerate(EXPRESSIONS):
            with self.subTest(index=index):
                result, sizes = self.trace(function)
                graph = write_graph([unmerge_tokens(result, sizes)], sizes)
                for rows, length in (1, 4), (2, 7), (5, 32):
                    self.assertIn(length, sizes.lengths())
                    x = torch.randn(200, WIDTH, requires_grad=True)
                    ids = torch.arange(rows * length).view(rows, length)
                    (got,), want = run(graph, ids, {"table": x}), function(x[ids])
                    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
                    seed = torch.randn_like(want)
                    gradients = (torch.autograd.grad(y, x, seed) for y in (got, want))
                    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    def test_questions_about_the_length_narrow_it(self):
        for function, lengths in [
            (lambda x: x + 1, range(2, LONGEST + 1)),
            (lambda x: x + 1 if 10 < x.shape[1] <= 30 else x, range(11, 31)),
            (lambda x: sum(x[:, i : i + 1] for i in range((x.shape[1] + 7) // 8)), range(17, 25)),
            (lambda x: sum(x.unbind(1)), range(19, 20)),
            (lambda x: x * places(x).sum().item(), range(19, 20)),
        ]:
            with self.subTest(lengths=lengths):
                self.assertEqual(self.trace(function)[1].lengths(), lengths)

    def test_refusals(self):
        for function, reason in [
            (lambda x: x + 1 if x.sum() > 0 else x, "depends on the values in a tensor"),
            (lambda x: x[x > 0], "shapes depend on the data"),
            (lambda x: x + self.table.mul_(2)[0], "changes 'table' as it runs"),
            (lambda x: x + torch.randn_like(x), "draws random numbers"),
            (lambda x: x.to(torch.float8_e4m3fn).float(), "floats of 8 bits"),
            (lambda x: sum(x.unbind(0)), "loops over the rows"),
            (lambda x: x + 1 if len(x) > 4 else x, "different things for different batches"),
            (torch.digamma, "no operator for .*digamma"),
        ]:
            with self.subTest(reason=reason), self.assert_refused(reason):
                result, sizes = self.trace(function)
                sizes.lengths()
                write_graph([result], sizes)


OWN_CODE = """
from pathlib import Path
from transformers import ArceeConfig, ArceeForCausalLM

Path({mark!r}).touch()

class OwnConfig(ArceeConfig):
    model_type = "own"

class OwnModel(ArceeForCausalLM):
    config_class = OwnConfig
"""


class Folder(Case):
    def setUp(self):
        super().setUp()
        self.model = self.folder / "model"

    def configure(self, family, **changes):
        module = shrunk_model(family, **changes)
        module.config.save_pretrained(self.model)
        return module

    def edit_config(self, **changes):
        path = self.model / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def convert(self, *arguments, **settings):
        """Gives the notes, and leaves the graph in `self.graph`."""
        written = ir.load(partita.convert(self.model, *arguments, **settings))
        self.graph = written.graph
        return json.loads(written.metadata_props["partita.model"])

    def nodes(self, op_type):
        return [node for node in self.graph if node.op_type == op_type]


class ConvertTest(Folder):
    def assert_same_logits(self, module, length, documents=()):
        ids = torch.randint(VOCABULARY, (2, length))
        with torch.no_grad():
            parts = [module(input_ids=x).logits for x in ids.split(documents or length, 1)]
            (got,) = run(self.graph, ids, module.state_dict(), documents)
        torch.testing.assert_close(got, torch.cat(parts, 1), rtol=1e-3, atol=1e-3)

    def test_attention_keeps_its_window_cap_and_dropout(self):
        self.configure("vaultgemma", attention_dropout=0.25)
        self.assertEqual(self.convert()["documents"], "")
        settings = [{k: x.value for k, x in n.attributes.items()} for n in self.nodes("Attention")]
        self.assertEqual([x["window"] for x in settings], [6, 0, 6, 0])
        self.assertEqual({(x["causal"], x["cap"], x["dropout"]) for x in settings}, {(1, 50, 0.25)})
        self.assertNotIn("document_starts", [x.name for x in self.graph.inputs])

    def test_an_unusual_attention_function_is_traced_as_it_is(self):
        code = transformers.models.vaultgemma.modeling_vaultgemma
        usual = code.eager_attention_forward

        def without_cap(*operands, softcap, **settings):
            return usual(*operands, **settings)

        module = self.configure("vaultgemma")
        with mock.patch.object(code, "eager_attention_forward", without_cap):
            self.assertEqual(self.convert()["documents"], "")
            self.assertEqual(self.nodes("Attention"), [])
            self.assert_same_logits(module, 30, [21, 9])

    def test_chunks_and_a_threshold_on_places(self):
        module = self.configure("llama4_text", floor_scale=30)
        self.assertEqual(self.convert()["documents_up_to"], 29)
        self.assert_same_logits(module, 29, [8, 21])
        self.assert_same_logits(module, 40)

    def test_frequencies_that_change_with_the_length(self):
        rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0}
        rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        module = self.configure(
            "arcee", rope_parameters=rope | {"original_max_position_embeddings": 24}
        )
        self.assertEqual(self.convert()["documents_up_to"], 24)
        for length in 24, 25:
            self.assert_same_logits(module, length)
        module = self.configure("arcee", rope_parameters={"rope_type": "dynamic", "factor": 4.0})
        self.assertEqual(self.convert(12)["sequences"], [2, POSITIONS - 1])
        self.assertEqual(self.convert(60)["sequences"][0], POSITIONS + 1)
        self.assert_same_logits(module, 70)

    def test_a_table_of_positions_limits_the_length(self):
        self.configure("roberta")
        self.assertEqual(self.convert()["sequences"], [2, POSITIONS - 2])
        self.configure("opt")
        with self.assert_refused(f"positions for {POSITIONS} tokens, and not for 49"):
            self.convert(49)

    def test_a_loop_needs_the_length(self):
        self.configure("rwkv")
        with self.assert_refused("loops over the sequence.* with --seq N"):
            self.convert()
        notes = self.convert(5)
        self.assertEqual((notes["sequences"], notes["causal"]), ([5, 5], True))
        self.assertIn("other logits in a packed row", notes["documents"])

    def test_what_the_code_widens_is_noted(self):
        # One casts with `.to(torch.float32)` and back with `.to(x.dtype)`, and one with methods.
        for family, wide, narrow in [
            ("arcee", {"Pow", "Mul"}, {"Mul_1"}),
            ("vaultgemma", {"Pow", "Mul", "Add_1", "Mul_1"}, set()),
        ]:
            with self.subTest(family=family):
                self.configure(family)
                noted = [name.split("/") for name in self.convert()["float32"] if "layers." in name]
                ops = {op for module, op in noted if module == "model.layers.1.input_layernorm"}
                self.assertEqual((wide - ops, narrow & ops), (set(), set()))
                self.assertEqual([module for module, _ in noted if "norm" not in module], [])

    def test_a_bias_that_the_code_rounds_to_16_bits(self):
        module = self.configure("falcon", alibi=True, max_position_embeddings=512)
        self.assertNotEqual(self.convert()["documents"], "")
        self.assert_same_logits(module, 400)

    def test_rows_of_one_token(self):
        module = self.configure("arcee")
        self.assertEqual(self.convert(1)["sequences"], [1, 1])
        self.assert_same_logits(module, 1)

    def test_experts_and_their_stored_forms(self):
        self.configure("olmoe", output_router_logits=True, router_aux_loss_coef=0.5)
        notes = self.convert()
        experts = "model.layers.1.mlp.experts"
        by_expert = {"name": f"{experts}.", "endings": [".gate_proj.weight", ".up_proj.weight"]}
        joined = {"name": f"{experts}.gate_up_proj", "dims": [[0], [1, 2], [3]]}
        forms = notes["parameters"][f"{experts}.gate_up_proj"]["forms"]
        self.assertEqual(forms, [by_expert | {"dims": [[2], [3]]}, joined])
        self.assertEqual((len(self.nodes("Experts")), notes["balance_loss"]), (4, 0.5))

    def test_starts_and_ties(self):
        self.configure("arcee", pad_token_id=2, tie_word_embeddings=True, initializer_range=0.5)
        parameters = self.convert()["parameters"]
        start = {"mean": 0, "deviation": 0.5, "zero_row": 2}
        self.assertEqual(parameters["model.embed_tokens.weight"]["start"], start)
        self.assertEqual(parameters["model.embed_tokens.weight"]["tied"], ["lm_head.weight"])
        self.assertEqual(parameters["model.norm.weight"]["start"], {"mean": 1, "deviation": 0})

    def test_what_trains(self):
        self.configure("pegasus")
        self.assertNotIn(
            "trained", self.convert()["parameters"]["model.decoder.embed_positions.weight"]
        )
        self.configure("ernie4_5_moe")
        fixed = [name for name, notes in self.convert()["parameters"].items() if "trained" in notes]
        self.assertEqual({name.split(".")[-1] for name in fixed}, {"e_score_correction_bias"})

    def test_the_check_finds_a_wrong_value_or_gradient(self):
        faults = {
            "the logits are off": {"silu": lambda x: x.sigmoid() * x * 1.01},
            "the gradient of .* is off": {"silu": lambda x: x.sigmoid().detach() * x},
        }
        self.configure("olmoe")
        for most_held in 1 << 16, 100:  # With the second, it runs on sketches.
            with mock.patch.object(skeletons, "_MOST_HELD", most_held):
                self.convert()
                before = (self.model / "partita.onnx").read_bytes()
                for reason, fault in faults.items():
                    with mock.patch.dict(LOWERINGS, fault), self.assert_refused(reason):
                        self.convert()
                self.assertEqual((self.model / "partita.onnx").read_bytes(), before)
        self.assertEqual({x.name for x in self.model.iterdir()}, {"config.json", "partita.onnx"})

    def test_own_code_runs_only_if_trusted(self):
        self.configure("arcee")
        mark = self.folder / "ran"
        (self.model / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        self.edit_config(auto_map=classes)
        self.assertEqual(self.convert()["code"], {})
        self.edit_config(model_type="own")
        with self.assert_refused("--trust-remote-code"):
            self.convert()
        self.assertFalse(mark.exists())
        cache = mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(self.folder))
        with cache:
            code = self.convert(trust_remote_code=True)["code"]
        self.assertEqual(code, {"own.py": (self.model / "own.py").read_text()})

    def test_kernels_that_the_config_names_are_ignored(self):
        self.configure("arcee")
        self.edit_config(attn_implementation="flash_attention_2")
        self.convert()
        self.assertEqual(len(self.nodes("Attention")), 4)

    def test_refusals(self):
        self.configure("opt", layerdrop=0.1)
        with self.assert_refused("LayerDrop.*set that to 0"):
            self.convert()
        self.configure("deepseek_v32", index_topk=4, index_n_heads=1)
        with self.assert_refused("tokens with equal scores"):
            self.convert()
        for text, reason in [
            ("{", "cannot read its config.json"),
            ("[]", "not a JSON object"),
            ('{"model_type": "vit"}', "no causal language model of the type 'vit'"),
            ('{"model_type": "unheard_of"}', "unheard_of"),
            ('{"model_type": "arcee", "num_hidden_layers": 99999}', "the limit is 10000"),
        ]:
            (self.model / "config.json").write_text(text)
            with self.subTest(reason=reason), self.assert_refused(reason):
                self.convert()
        with self.assert_refused("`seq` is 0"):
            self.convert(0)
        with self.assert_refused("end the name in .onnx"):
            self.convert(output=self.model / "config.json")
        shutil.rmtree(self.model)
        with self.assert_refused("is not a folder"):
            self.convert()

    def test_the_command(self):
        self.configure("bart")
        graph = self.folder / "graph.onnx"
        with contextlib.redirect_stdout(io.StringIO()) as said:
            self.assertEqual(main(["convert", str(self.model), "-o", str(graph)]), 0)
        self.assertIn(f"{graph}: bart, for rows of 2 to {POSITIONS} tokens", said.getvalue())
        self.assertIn("Packed rows will be refused", said.getvalue())
        self.assertEqual(self.files(), ["graph.onnx", "model"])


class ConvertedTrainingTest(Folder):
    def test_a_sample_of_families(self):
        for family, packs in {"olmoe": True, "gpt_neo": True, "bart": False}.items():
            with self.subTest(family=family):
                shrunk_model(family).save_pretrained(self.folder / family)
                partita.convert(self.folder / family)
                trial = Trial(self.folder / family, self.folder, MPIRUN)
                trial.compare_training()
                self.assertEqual(trial.compare_packed_rows(), packs)

    def test_weights_as_they_are_published(self):
        def without_prefix(name):
            return name.removeprefix("transformer.")

        for index, (family, saving, rename) in enumerate(
            [
                ("olmoe", {"max_shard_size": "40KB"}, None),
                ("olmoe", {"save_original_format": False}, None),
                ("gpt_neox", {}, None),
                ("bloom", {}, without_prefix),
                ("bert", {}, lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma")),
            ]
        ):
            with self.subTest(family=family, saving=saving):
                model = self.folder / str(index)
                shrunk_model(family).save_pretrained(model, **saving)
                if rename:
                    stored = load_file(model / "model.safetensors")
                    renamed = {rename(name): x.clone() for name, x in stored.items()}
                    self.assertNotEqual(renamed.keys(), stored.keys())
                    save_file(renamed, model / "model.safetensors", {"format": "pt"})
                partita.convert(model)
                Trial(model, self.folder).compare_training()
