"""The writers of data files, read back by the safetensors library and by partita."""

import json
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from support import Case
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import partita


class Endless(Dataset):
    """Never raises IndexError."""

    def __len__(self):
        return 5

    def __getitem__(self, i):
        return np.full(2, i, np.float32), i


class Stream(IterableDataset):
    def __iter__(self):
        return ({"text": "unwanted", "labels": i, "x": [float(i), i]} for i in range(5))


def tokenizer_of(size):
    model = tokenizers.models.WordLevel({str(i): i for i in range(size)}, "1")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.eos_token = "0"
    return tokenizer


class RowsTest(Case):
    def assert_holds(self, expected):
        torch.testing.assert_close(load_file(self.data), expected, rtol=0, atol=0)

    def test_tensors_of_every_type_and_layout_in_several_slabs(self):
        values = torch.randn(7, 3) * 9
        expected = {
            str(dtype): values.abs().to(dtype)
            for dtype in (torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64)
        }
        expected |= {"strided": values[:, 1], "größe": values.t().contiguous().t()}
        given = expected | {
            "graph": values.clone().requires_grad_(),
            "reversed": values.numpy()[::-1],
            "big": values.numpy().astype(">f4"),
            "list": list(range(7)),
        }
        expected |= {"graph": values, "reversed": values.flip(0), "big": values}
        with mock.patch("partita._data._SLAB_ELEMENTS", 100):
            self.assertEqual(partita.write_tensors(self.data, given), 7)
        self.assert_holds(expected | {"list": torch.arange(7)})

    def test_every_kind_of_dataset_gives_the_same_file(self):
        x, labels = torch.arange(5.0)[:, None].expand(5, 2), torch.arange(5)
        files = set()
        for dataset in [
            *(TensorDataset(x, labels), Endless(), Stream(), zip(x, labels, strict=True)),
            *(DataLoader(Endless(), batch_size=size) for size in (2, None)),
        ]:
            self.assertEqual(partita.write_dataset(self.data, dataset, ["x", "labels"]), 5)
            self.assert_holds({"x": x, "labels": labels})
            files.add(self.data.read_bytes())
        self.assertEqual((len(files), self.files()), (1, ["data.safetensors"]))

    def test_rows_are_not_kept(self):
        def rows():
            earlier = []
            for i in range(200):
                self.assertLessEqual(sum(row() is not None for row in earlier), 3)
                x = torch.zeros(2**14)
                earlier.append(weakref.ref(x))
                yield {"labels": i, "x": x}

        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        partita.write_dataset(self.data, rows())
        self.assertLess(tracemalloc.get_traced_memory()[1], self.data.stat().st_size / 10)

    def test_bad_rows_are_refused_and_the_old_file_stays(self):
        self.data.write_text("old")
        for rows, names, reason in [
            ([{"x": [1, 2]}, {"x": [1]}], None, r"'x' of row 1 has shape \[1\], but \[2\]"),
            ([{"x": 1}, {"x": 0.5}], None, "'x' of row 1 is of torch.float32 and does not fit"),
            ([{"x": 1}, {"x": 1, "y": 1}], None, "only one of rows 0 and 1 has 'y'"),
            ([{"x": "text"}], None, "'x' of row 0 is not an array of numbers"),
            ([{"x": 1j}], None, "complex"),
            ([{"label": 1}], ["labels"], "row 0 lacks 'labels'; it has 'label'"),
            ([(1, 2)], None, "row 0 has 2 items, and 0 are named"),
            ([(1, 2)], ["x", "x"], "different names"),
            ([], None, "no rows"),
        ]:
            with self.subTest(reason), self.assert_refused(reason):
                partita.write_dataset(self.data, rows, names)
        with self.assert_refused(r"'x' is \[2\], 'labels' is \[3\]"):
            partita.write_tensors(self.data, {"x": [1, 2], "labels": [1, 2, 3]})
        self.assertEqual((self.files(), self.data.read_text()), (["data.safetensors"], "old"))

    def test_bad_paths_are_refused(self):
        for name, reason in [
            ("a.BIN", "as tokens"),
            ("a.npy", "as tokens"),
            ("a/b", "no folder"),
            (".", "is a folder"),
        ]:
            with self.subTest(name), self.assert_refused(reason):
                partita.write_tensors(self.folder / name, {"x": [1]})


class TokensTest(Case):
    def setUp(self):
        super().setUp()
        self.data = self.folder / "data.bin"

    def test_each_text_ends_in_one_end_token(self):
        texts = iter(["\N{BYTE ORDER MARK}2 3\r\n4", "", "5 0", "6"])
        with mock.patch("partita._tokens._GROUP_TEXTS", 2):
            self.assertEqual(partita.write_tokens(self.data, texts, tokenizer_of(9)), 8)
        self.assertEqual(np.fromfile(self.data, "<u2").tolist(), [2, 3, 4, 0, 5, 0, 6, 0])

    def test_partita_reads_the_tokens_of_the_largest_uint16_and_the_smallest_uint32_vocabulary(
        self,
    ):
        self.model = self.folder / "config.json"
        for size, dtype, flags in (65536, "<u2", ()), (65537, "<u4", ("--token-type", "uint32")):
            partita.write_tokens(self.data, f"{size - 1} 2 3 4", tokenizer_of(size))
            self.assertEqual(np.fromfile(self.data, dtype).tolist(), [size - 1, 2, 3, 4, 0])
            config = {"model_type": "gpt2", "vocab_size": size, "n_embd": 2, "n_head": 1}
            self.model.write_text(json.dumps(config | {"n_layer": 1}))
            job = ("--data", self.data, "--seq", 2, "--batch", 1, *flags)
            self.assertEqual(self.run_partita("eval", *job)["rows"], 2)

    def test_an_index_of_other_tokens_is_not_left_to_describe_these(self):
        self.data.with_suffix(".idx").touch()
        with self.assert_refused(r"data\.idx"):
            partita.write_tokens(self.data, "2 3", tokenizer_of(9))
        self.assertEqual(self.files(), ["data.idx"])

    def test_bad_texts_and_names_leave_no_file(self):
        for name, texts, reason in [
            ("a.bin", ["2", b"3"], "text 1 is of type bytes"),
            ("a.bin", [""], "no text"),
            ("a.txt", ["2"], r"end the name in \.bin"),
        ]:
            with self.subTest(reason), self.assert_refused(reason):
                partita.write_tokens(self.folder / name, texts, tokenizer_of(9))
        self.assertEqual(self.files(), [])
