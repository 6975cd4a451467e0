"""`prepare`: what it teaches under each template, what it reads, and how it packs."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import unittest
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet
from chat_templates import BASE, DEEPSEEK_R1, FAMILIES, GLM, GPT_OSS, PHI
from safetensors.numpy import load_file

import partita
from partita._prepare import records
from partita._prepare.packing import pack

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
FUNCTION = {"name": "tide", "arguments": {"port": "Å"}}


@cache
def tokenizer_of(family):
    return FAMILIES.get(family, BASE).tokenizer()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    return [turn(("user", "assistant")[i % 2], content) for i, content in enumerate(contents)]


def with_tools(function=FUNCTION, results=1):
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return [
        turn("user", "When?"),
        turn("assistant", None, tool_calls=[call]),
        *[turn("tool", "noon", tool_call_id="a1b2c3d4e")] * results,
        *chat("", "At noon.", "Thanks", "Welcome")[1:],
    ]


def lines_of(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.output = self.folder / "train.safetensors"

    def write(self, name, data):
        path = self.folder / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    def prepare(self, rows, family="phi", seq=512, **options):
        """`rows` are records, or a file. Gives each document's tokens and labels."""
        path = rows if isinstance(rows, Path) else self.write("chats.jsonl", lines_of(rows))
        self.tokenizer = tokenizer_of(family) if isinstance(family, str) else family.tokenizer()
        self.summary = partita.prepare(path, self.tokenizer, seq, self.output, **options)
        self.notices = "\n".join(self.summary.notices)
        return self.documents(self.output, seq)

    def documents(self, path, seq):
        tensors, found = load_file(path), []
        rows = (tensors[name] for name in ("input_ids", "position_ids", "labels"))
        for ids, positions, labels in zip(*rows, strict=True):
            self.assertEqual(len(ids), seq)
            parts = np.split(np.arange(seq), np.flatnonzero(positions == 0)[1:])
            for part in parts:
                self.assertEqual(positions[part].tolist(), list(range(len(part))))
                tokens, targets = ids[part].tolist(), labels[part].tolist()
                for target, following in zip(targets, [*tokens[1:], -100], strict=True):
                    self.assertIn(target, (following, -100))
                if set(targets) == {-100}:
                    self.assertIs(part, parts[-1], "only the padding has no label")
                else:
                    found.append((tokens, targets))
        return found

    def lessons(self, labels):
        runs = groupby(labels, lambda label: label != -100)
        return [self.tokenizer.decode(list(run)) for is_taught, run in runs if is_taught]

    def one(self, record, family="phi", **options):
        """The text of one record, and its stretches that are taught."""
        ((ids, labels),) = self.prepare([record], family, **options)
        return self.tokenizer.decode(ids), self.lessons(labels)

    def assert_refused(self, reason):
        return self.assertRaisesRegex(partita.Error, reason)


class Templates(Case):
    def replies(self, family, *contents):
        lessons = [" " * (family == "mistral") + text + FAMILIES[family].end for text in contents]
        return [*lessons[:-1], EMPTY_THOUGHT * (family == "qwen3") + lessons[-1]]

    def test_the_tokens_are_transformers_and_the_replies_are_taught(self):
        rng = random.Random(0)
        words = ["yes", "assistant", "user", "潮", "é", "<b>", "no\n\nor", "model"]
        for family in FAMILIES:
            chats = [
                chat(*(" ".join(rng.choices(words, k=rng.randint(1, 2))) for _ in range(turns)))
                for turns in [2, 4, 6] * 8
            ] + [chat("yes", "yes", "yes", "yes")]
            with self.subTest(family):
                found = self.prepare([{"messages": each} for each in chats], family)
                expected = [
                    (
                        self.tokenizer.apply_chat_template(each, return_dict=False),
                        self.replies(family, *(reply["content"] for reply in each[1::2])),
                    )
                    for each in chats
                ]
                self.assertCountEqual([(i, self.lessons(labels)) for i, labels in found], expected)
                self.assertEqual(self.notices, "")

    def test_trimmed_and_empty_replies(self):
        for family in ("llama3", "gemma2", "mistral", "phi"):
            with self.subTest(family):
                _, lessons = self.one(
                    {"messages": chat(" a \n", "\n b", "c", "", "d", " e")}, family
                )
                self.assertEqual(lessons, self.replies(family, "b", "", "e"))
                self.assertIn("some replies are empty", self.notices)

    def test_turns_that_quote_the_templates_own_marks(self):
        for family in FAMILIES:
            with self.subTest(family):
                tokenizer = tokenizer_of(family)
                quoted = tokenizer.apply_chat_template(chat("x", "y", "z", "w"), tokenize=False)
                reply = f"a{FAMILIES[family].end}b"
                _, lessons = self.one({"messages": chat(quoted, reply, quoted, "w")}, family)
                self.assertEqual(lessons, self.replies(family, reply, "w"))
                self.assertIn("spells a special token", self.notices)

    def test_a_system_turn_is_never_lost(self):
        record = {"messages": [turn("system", "Be brief."), *chat("a", "b", "c", "d")]}
        places = {
            "llama3": "1 May\nBe brief.<|eot_id|>",
            "qwen3": "system\nBe brief.<|im_end|>",
            "gemma2": "user\nBe brief.\n\na<end_of_turn>",
            "gemma3": "user\nBe brief.\n\na<end_of_turn>",
            "mistral": "[INST] Be brief.\n\nc[/INST]",
            "phi": "<|system|>Be brief.<|end|>",
        }
        for family, place in places.items():
            with self.subTest(family):
                text, lessons = self.one(record, family)
                self.assertIn(place, text)
                self.assertEqual(lessons, self.replies(family, "b", "d"))
                self.assertEqual("system turn" in self.notices, family in ("gemma2", "mistral"))

    def test_reasoning_is_taught_where_the_template_keeps_it(self):
        inline = chat("a", "<think>\nhm\n</think>\n\nb", "c", "<think>\nso\n</think>\n\nd")
        apart = chat("a", "b", "c", "d")
        apart[1]["reasoning_content"], apart[3]["reasoning_content"] = "hm", "so"
        for messages in (inline, apart, [*apart, turn("user", "bye")]):
            _, lessons = self.one({"messages": messages}, "qwen3")
            self.assertEqual(lessons, ["b<|im_end|>", "<think>\nso\n</think>\n\nd<|im_end|>"])
            self.assertIn("leaves out or changes the reasoning", self.notices)

    def test_what_the_generation_prompt_holds_is_not_taught(self):
        record, options = {"messages": chat("a", "<b>", "c", "d")}, {"enable_thinking": False}
        for text, lessons in (
            self.one(record, "qwen3", template_options=options),
            self.one(record | {"chat_template_kwargs": options}, "qwen3"),
        ):
            self.assertIn(EMPTY_THOUGHT + "d", text)
            self.assertEqual(lessons, ["<b><|im_end|>", "d<|im_end|>"])

    def test_tool_calls_are_taught_and_their_results_are_not(self):
        call = json.dumps(FUNCTION, ensure_ascii=False)
        calls = {
            "llama3": f"{call}<|eom_id|>",
            "qwen3": f"<tool_call>{call}</tool_call><|im_end|>",
            "mistral": f"[TOOL_CALLS]{call}</s>",
        }
        as_string = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
        forms = [(FUNCTION, TOOLS, 1), (as_string, json.dumps(TOOLS), 2)]
        for family, (function, tools, results) in product(calls, forms):
            with self.subTest(family, results=results):
                record = {"messages": with_tools(function, results), "tools": tools}
                text, lessons = self.one(record, family, seq=1024)
                self.assertIn(json.dumps(TOOLS[0]), text)
                self.assertEqual(
                    lessons, [calls[family], *self.replies(family, "At noon.", "Welcome")]
                )

    def test_tools_that_a_template_would_pass_over_are_refused(self):
        for family in ("phi", "gemma3"):
            with self.assert_refused("line 1: it has tool calls, which the chat template does not"):
                self.one({"messages": with_tools()}, family)
            with self.assert_refused("it has tools, which"):
                self.one({"messages": chat("a", "b"), "tools": TOOLS}, family)

    def test_replies_that_open_a_chat_or_follow_each_other(self):
        messages = [turn("assistant", "a"), *chat("b", "c"), turn("assistant", "d")]
        for family in ("phi", "llama3", "qwen3"):
            with self.subTest(family):
                _, lessons = self.one({"messages": messages}, family)
                self.assertEqual(lessons, self.replies(family, "a", "c", "d"))

    def test_templates_with_other_ends(self):
        turns = "{%% for m in messages %%}%s{%% endfor %%}{{ '%s' if add_generation_prompt }}"
        by_next_turn = turns % ("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>")
        in_words = turns % ("{{ m.role }}: {{ m.content }}{{ '\\n' }}", "assistant:")
        by_two = turns % ("<|{{ m.role }}|>{{ m.content }}<|end|></s>", "<|assistant|>")
        marked = PHI.replace("{{- '<|'", "{% generation %}{{- '<|'").replace(
            "{%- endfor", "{%- endgeneration %}{%- endfor"
        )
        record = {"messages": chat("a", "b\nuser: c", "d", "e")}
        for template, lessons in (
            (by_next_turn, ["b\nuser: c<|user|>", "e<|user|>"]),
            (in_words, [" b\nuser: c\n", " e\n"]),
            (by_two, ["b\nuser: c<|end|></s>", "e<|end|></s>"]),
            (marked, ["b\nuser: c<|end|>", "e<|end|>"]),
        ):
            with self.subTest(template):
                self.assertEqual(self.one(record, replace(BASE, template=template))[1], lessons)

    def test_a_call_that_its_results_first_token_ends(self):
        prompt, call, result, *rest = with_tools()
        for messages, lessons in (
            ([prompt, call], []),
            ([prompt, call, result, *rest], ["At noon.<|user|>", "Welcome<|user|>"]),
            ([prompt, call, result, *rest[1:]], ["Welcome<|user|>"]),
        ):
            found = self.one({"messages": messages, "tools": TOOLS}, replace(BASE, template=GLM))
            self.assertEqual(found[1], ["tide<|tool|>", *lessons])

    def test_dropped_reasoning_that_had_a_header_of_its_own(self):
        prompt, call, result, *rest = with_tools()
        messages = [prompt, call, result, call, result, *rest]
        record = {"messages": [m | {"thinking": "hm"} if m is call else m for m in messages]}
        record["messages"][-1] |= {"thinking": "so"}
        _, lessons = self.one(record | {"tools": TOOLS}, replace(BASE, template=GPT_OSS))
        last = "so<|end|><|assistant|>Welcome<|end|>"
        self.assertEqual(lessons, ["tide<|call|>", "tide<|call|>", "At noon.<|end|>", last])

    def test_the_last_replys_reasoning_is_kept_where_a_template_drops_all(self):
        for last in ("<think>\nso</think>d", "so</think>d"):
            record = {"messages": chat("a", "<think>hm</think>b", "c", last)}
            text, lessons = self.one(record, replace(BASE, template=DEEPSEEK_R1))
            self.assertEqual(lessons, ["b</s>", "so</think>d</s>"])
            self.assertIn("c<|assistant|><think>\nso", text)

    def test_a_later_system_turn_is_written_or_refused(self):
        record = {"messages": [*chat("a", "b"), turn("system", "Be brief."), *chat("c", "d")]}
        self.assertIn("Be brief.", self.one(record)[0])
        with self.assert_refused("line 1: it has a system turn after its start"):
            self.one(record, "llama3")

    def test_a_mistyped_variable_is_refused(self):
        with self.assert_refused("has no variable 'enable_think'"):
            self.one(chat("a", "b"), "qwen3", template_options={"enable_think": False})

    def test_the_date_is_noticed_only_if_it_is_written(self):
        dated = replace(BASE, template="{{ day or strftime_now('%d %b %Y') }}" + PHI)
        for options in ({}, {"day": "1 May"}):
            self.one(chat("a", "b"), dated, template_options=options)
            self.assertEqual("today's date" in self.notices, not options)

    def test_an_end_at_which_the_model_would_not_stop_is_noticed(self):
        tokenizer, path = tokenizer_of("phi"), self.write("a.json", json.dumps([chat("a", "b")]))
        tokenizer.save_pretrained(self.folder)
        end = tokenizer.convert_tokens_to_ids("<|end|>")
        for stops in (tokenizer.eos_token_id, [tokenizer.eos_token_id, end]):
            self.write("generation_config.json", json.dumps({"eos_token_id": stops}))
            notices = partita.prepare(path, self.folder, 32, self.output).notices
            self.assertEqual(f"add {end} to eos_token_id" in str(notices), isinstance(stops, int))

    def test_a_base_model_needs_a_template(self):
        record = {"messages": chat("a", "b")}
        with self.assert_refused("has no chat template.*--chat-template"):
            self.one(record, "base", skip_bad=True)
        template = self.write("phi.jinja", PHI.strip())
        self.assertEqual(self.one(record, "base", chat_template=template)[1], ["b<|end|>"])

    def test_a_templates_refusal_names_the_line(self):
        rows = [{"messages": chat("a", "b")}, {"messages": [turn("user", "a"), *chat("a", "b")]}]
        with self.assert_refused("line 2: the chat template fails: take turns"):
            self.prepare(rows, "gemma3")


class Formats(Case):
    def test_every_format_gives_the_same_conversation(self):
        messages = [turn("system", "s"), *chat("a", "b", "c\n\nd", "7")]
        speakers = ["system", "human", "gpt", "Human", "GPT"]
        shared = [
            {"from": s, "value": m["content"]} for s, m in zip(speakers, messages, strict=True)
        ]
        parts = [
            m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in messages
        ]
        expected = self.one({"messages": messages}, "llama3")
        for record in (
            messages,
            {"messages": json.dumps(messages), "tools": ""},
            {"messages": [m | {"tool_calls": [], "weight": None} for m in parts], "tools": []},
            {"conversations": shared, "text": "another column"},
            {"conversations": shared[1:], "system": "s"},
            {"instruction": "c", "input": "d", "output": 7, "system": "s", "history": [["a", "b"]]},
        ):
            with self.subTest(record):
                self.assertEqual(self.one(record, "llama3"), expected)

    def test_only_a_completion_and_replies_with_weight_are_taught(self):
        messages = chat("a", "b", "c", "d")
        weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
        for record in (
            {"messages": weighted},
            {"prompt": messages[:3], "completion": messages[3:]},
            {"prompt": messages[:3], "completion": "d"},
            {"prompt": json.dumps(messages[:3]), "completion": json.dumps(messages[3:])},
        ):
            self.assertEqual(self.one(record), (self.one({"messages": messages})[0], ["d<|end|>"]))

    def test_a_completion_that_spells_turns_stays_text_after_a_plain_prompt(self):
        written = json.dumps(chat("a", "b"))
        self.assertEqual(
            self.one({"prompt": "[1]", "completion": written})[1], [written + "<|end|>"]
        )

    def test_nan_is_an_empty_cell(self):
        record = {"instruction": "a", "output": "b"}
        empty = dict.fromkeys(["input", "system", "history"], float("nan"))
        self.assertEqual(self.one(record | empty), self.one(record))

    def test_sharegpts_tool_turns(self):
        turns = [("human", "a"), ("function_call", json.dumps(FUNCTION))]
        turns += [("observation", {"at": 12}), ("gpt", "b")]
        record = {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}
        text, lessons = self.one(record | {"tools": json.dumps([TOOLS[0]["function"]])}, "qwen3")
        self.assertIn(json.dumps(TOOLS), text)
        self.assertIn('<result>{"at": 12}</result>', text)
        self.assertRegex(lessons[0], '^<tool_call>{"name": "tide", "arguments": {"port": "Å"}}')

    def test_strings_are_turns_unless_there_is_no_template(self):
        record = {"prompt": "1+1=", "completion": "2"}
        self.assertEqual(self.one(record), self.one({"messages": chat("1+1=", "2")}))
        self.assertEqual(self.one(record, "base"), ("<s>1+1=2</s>", ["2</s>"]))
        self.assertEqual(self.one(record, "mistral", chat_template="none")[0], "<s>1+1=2</s>")

    def test_text_has_one_start_and_one_end(self):
        for text in ("abc", "<s>abc</s>"):
            self.assertEqual(self.one({"text": text}, "base"), ("<s>abc</s>", ["abc</s>"]))

    def test_each_token_of_a_long_text_is_taught_once(self):
        for family, seq, length in product(("base", "qwen3"), (2, 3, 8), (1, 6, 7, 12, 13, 26)):
            text = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:length]
            found = self.prepare([{"text": text}], family, seq=seq)
            whole = [*self.tokenizer(text)["input_ids"], self.tokenizer.eos_token_id]
            taught = [label for _, labels in found for label in labels if label != -100]
            self.assertCountEqual(taught, whole[1:], (family, seq, length))
            if family == "base" and seq > 2:
                self.assertEqual({ids[0] for ids, _ in found}, {whole[0]})

    def test_a_text_file_is_one_text(self):
        text = "".join(f"line {i}\n" for i in range(40))
        with mock.patch.object(records, "_BLOCK_CHARACTERS", 50):
            found = self.prepare(self.write("book.txt", text.replace("\n", "\r\n")), "base", seq=32)
        taught = "".join("".join(self.lessons(labels)) for _, labels in found)
        self.assertCountEqual(taught, text + "</s>")
        self.assertEqual(self.summary.records, 1)


class Files(Case):
    ROWS = [{"prompt": f'é "{i}", [and];\n{{so}}', "completion": f"潮\u2028{i}"} for i in range(9)]

    def table(self, delimiter):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerows(
            [["Prompt", "completion "], *(row.values() for row in self.ROWS), ["", ""]]
        )
        return text.getvalue()

    def test_files_as_people_save_them(self):
        expected, lines = self.prepare(self.ROWS), lines_of(self.ROWS)
        files = {
            "windows.JSONL": ("\n" + lines + " \n").replace("\n", "\r\n").encode("utf-8-sig"),
            "wide.jsonl": lines.encode("utf-16"),
            "joined.jsonl": "".join("\ufeff" + lines_of([row]) for row in self.ROWS).rstrip("\n"),
            "packed.jsonl.gz": gzip.compress(lines.encode()),
            "lines.json": lines,
            "array.json": json.dumps(self.ROWS),
            "indented.json": json.dumps(self.ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
            "commas.csv": self.table(",").encode("utf-8-sig"),
            "excel.csv": "sep=;\r\n" + self.table(";"),
            "typed.csv": self.table("|").replace("|", "| "),
            "tabs.tsv": self.table("\t").encode("utf-16"),
        }
        for (name, data), block in product(files.items(), (7, 1000)):
            with self.subTest(name), mock.patch.object(records, "_BLOCK_CHARACTERS", block):
                self.assertEqual(self.prepare(self.write(name, data)), expected)

    def test_a_single_column_between_tabs_may_hold_commas(self):
        expected = self.prepare([{"text": "a, b"}])
        self.assertEqual(self.prepare(self.write("a.tsv", "text\na, b\n")), expected)

    def test_parquets_nulls_are_not_arguments(self):
        other = {"name": "tide", "arguments": {"day": 3}}
        rows = [{"messages": with_tools(f), "tools": json.dumps(TOOLS)} for f in (FUNCTION, other)]
        path = self.folder / "chats.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        self.assertEqual(self.prepare(path, "llama3", 1024), self.prepare(rows, "llama3", 1024))

    def test_a_bad_line_is_named_and_nothing_is_written(self):
        good = lines_of(self.ROWS[:1]) + "\n"
        bad_records = {
            "has 'question', but needs messages": {"question": "a"},
            "must be an object": 7,
            "no turn of the assistant's": {"messages": chat("a")},
            "turn 1 of 'messages' has the role 'narrator'": {"messages": [turn("narrator", "a")]},
            "has no 'content'": {"messages": [{"role": "assistant", "text": "a"}]},
            "part of type 'image'": {"messages": chat([{"type": "image"}], "b")},
            "the weight 0.5": {"messages": [turn("assistant", "a", weight=0.5)]},
            "'tools' is a string, but not one of JSON": {"messages": chat("a", "b"), "tools": "["},
            "'prompt' is a list of 2 values": {"prompt": ["a", "b"], "completion": ["c", "d"]},
            "is a list of 3 values": {"instruction": "Sort", "output": [1, 2, 3]},
            "half of a character": {"text": "\ud83d"},
        }
        cases = [
            ("a.jsonl", good + json.dumps(v), f"line 3: .*{k}") for k, v in bad_records.items()
        ]
        cases += [
            ("a.jsonl", good + '{"text": "a', "line 3: it is not JSON"),
            ("a.jsonl", good.encode() + b'{"text": "\xe9"}', "line 3: it is not UTF-8"),
            ("a.json", '[\n{"text": "a"},\n{"text":\n a}]', "line 4: it is not JSON"),
            ("a.json", '[\n{"text": "a"},\n', "line 3: .*not closed"),
            ("a.csv", 'text\n"a\nb"\nc,d\n', "line 4: it has 2 cells under 1"),
            ("a.csv", 'text\na\n"b\nc\n', "line 3: its quotes"),
            ("a.csv", "text\na\né\n".encode("cp1252"), "line 3: it is not UTF-8"),
            ("a.csv", "q,a\n1,2\n", "no header names"),
            ("a.txt", b"a\n\xff", "line 2: it is not UTF-8"),
            ("a.jsonl.gz", gzip.compress(good.encode())[:-9], "cannot be read"),
            ("a.parquet", good, "cannot be read as Parquet"),
            ("a.xlsx", good, "the end of the name"),
        ]
        self.output.write_text("earlier")
        for name, data, reason in cases:
            with self.subTest(reason):
                path = self.write(name, data)
                with self.assert_refused(f"{name}.*{reason}"):
                    self.prepare(path)
                path.unlink()
        self.assertEqual([path.read_text() for path in self.folder.iterdir()], ["earlier"])

    def test_bad_lines_can_be_left_out(self):
        path = self.write("a.jsonl", "{\n" + lines_of([*self.ROWS, {}]))
        self.assertEqual(len(self.prepare(path, skip_bad=True)), len(self.ROWS))
        self.assertRegex(self.notices, r"left out \(2 records, first .*line 1: it is not JSON")
        with self.assert_refused("nothing to teach.*chats.jsonl has no records"):
            self.prepare([])


class Rows(Case):
    def test_rows_are_full_where_the_lengths_allow(self):
        rng = np.random.default_rng(0)
        # Best fit alone fills the second and the third to about 90%.
        for least, most, seq in (1, 512, 512), (60, 100, 256), (500, 800, 2048), (32, 32, 64):
            lengths = rng.integers(least, most + 1, 3000)
            filled = np.bincount(pack(lengths, seq), lengths)
            self.assertLessEqual(filled.max(), seq)
            self.assertGreater(filled.min(), 0)
            self.assertGreaterEqual(filled.mean() / seq, 0.95, (least, most))

    def test_overlong_conversations(self):
        # Each has 5 tokens of the template's.
        rows = [{"messages": chat("a" * a, "b" * b)} for a, b in [(5, 10), (5, 20), (30, 1)]]
        with self.assert_refused("2 conversations of 3 .* is .*line 3. Pass --seq 36 "):
            self.prepare(rows, seq=20)
        self.assertEqual(len(self.prepare(rows, seq=36)), 3)
        self.assertEqual(len(self.prepare(rows, seq=20, overlong="drop")), 1)
        self.assertIn("dropped (2 records", self.notices)
        found = self.prepare(rows, seq=20, overlong="cut")
        lessons = [self.lessons(labels) for _, labels in found]
        self.assertCountEqual(lessons, [["b" * 10 + "<|end|>"], ["b" * 12]])
        self.assertRegex(self.notices, r"cut \(1 record.*\n.*nothing within a row are dropped \(1")

    def test_the_held_out_share_is_apart_and_follows_the_seed(self):
        rows = [{"messages": chat("a", str(i % 50))} for i in range(100)]
        files = []
        for seed in (0, 0, 1):
            train = self.prepare(rows, seq=64, eval_share=0.1, seed=seed)
            held = self.documents(self.folder / "train.eval.safetensors", 64)
            self.assertEqual((len(train), len(held)), (90, 10))
            self.assertFalse([document for document in held if document in train])
            files.append(self.output.read_bytes())
        self.assertEqual([files[0] == other for other in files[1:]], [True, False])
        written = self.summary.train
        self.assertEqual(written.tokens, sum(len(ids) for ids, _ in train))
        self.assertEqual(written.taught, sum(x != -100 for _, labels in train for x in labels))
        self.assertEqual(self.notices, "")
        self.prepare(rows, seq=64)
        self.assertIn("train.eval.safetensors is from an earlier run", self.notices)
        with self.assert_refused("leaves nothing to train on"):
            self.prepare(rows[:1], eval_share=0.1)

    def test_types_are_narrow_where_the_vocabulary_fits(self):
        path, tokenizer = self.write("a.txt", "ab"), BASE.tokenizer()
        for words, ids, labels in (32768, "i2", "i2"), (65536, "u2", "i4"), (65537, "i4", "i4"):
            with mock.patch.object(type(tokenizer), "get_vocab", return_value={"": words - 1}):
                partita.prepare(path, tokenizer, 3, self.output)
            types = {name: x.dtype for name, x in load_file(self.output).items()}
            self.assertEqual(types, {"input_ids": ids, "position_ids": "i2", "labels": labels})


class Command(Case):
    def test_a_folders_code_is_never_run(self):
        tokenizer_of("phi").save_pretrained(self.folder)
        own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
        self.write("tokenizer_config.json", json.dumps(own))
        self.write("own.py", "raise SystemExit('it ran')")
        with self.assert_refused("needs the folder's own code, which is never run"):
            partita.prepare(self.write("a.txt", "a"), self.folder, 8, self.output)

    def test_it_runs_without_pytorch_and_shows_an_example(self):
        tokenizer_of("gemma2").save_pretrained(self.folder / "model")
        self.write("a.jsonl", lines_of([{"messages": chat("Hi\x1b[2J", "Hello")}]))
        self.write("sitecustomize.py", "import sys; sys.modules['torch'] = None")
        paths = os.pathsep.join([str(self.folder), str(Path(partita.__file__).parents[1])])

        def run(flags):
            return subprocess.run(
                [sys.executable, "-m", "partita", "prepare", *flags.split()],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": paths},
                capture_output=True,
                text=True,
            )

        done = run("a.jsonl --model model --seq 32 -o train.safetensors")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn(
            "Hi\\x1b[2J<end_of_turn>\n<start_of_turn>model\n[[Hello<end_of_turn>]]", done.stdout
        )
        self.assertIn("1 document in 1 row of 32, 90.6% full; 29 tokens, 6 taught", done.stdout)
        weights = self.write("model/model.safetensors", "weights")
        done = run("a.jsonl --model model --seq 32 -o model/model.safetensors")
        self.assertEqual((done.returncode, weights.read_text()), (2, "weights"))
        self.assertIn("is an input or the model's weights", done.stderr)
