"""The lint's own checks, on small sources.

usage: python3 tests/lint/lint_test.py
"""

import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / ".ci"))

from operator_names import spelled_operators  # noqa: E402
from type_names import types_defined_twice  # noqa: E402

TRANSFER = "struct Transfer {\n  int peer = 0;\n};"


def within(namespace: str, code: str) -> str:
    opening = f"namespace {namespace}".rstrip()
    return f"{opening} {{\n\n{code}\n\n}}  // {opening}\n"


class TypeNamesTest(unittest.TestCase):
    def beside_transfer(self, text: str) -> list[str]:
        return types_defined_twice({Path("a.h"): within("partita", TRANSFER), Path("b.cc"): text})

    def test_names_the_type_and_both_places(self) -> None:
        (finding,) = self.beside_transfer("\n" + within("partita", TRANSFER))
        self.assertIn("partita::Transfer is defined in a.h:3 and b.cc:4", finding)

    def test_finds_every_way_to_define_a_type(self) -> None:
        for code in (
            "class Transfer final : public Step {\n};",
            "class Transfer\n    : public Step<int> {\n};",
            "enum class Transfer : uint8_t { kIn, kOut };",
            "union Transfer {\n};",
            "template <typename T>\nstruct alignas(sizeof(T)) Transfer {\n};",
            within("", "int x;") + TRANSFER,
            "namespace CLI {\nclass App;\n}\n" + TRANSFER,
            'const char* kText = R"(\nnamespace std {\n)";\n' + TRANSFER,
        ):
            with self.subTest(code):
                self.assertEqual(len(self.beside_transfer(within("partita", code))), 1)

    def test_both_spellings_of_a_nested_namespace_are_one(self) -> None:
        sources = {
            Path("a.h"): within("partita::cpu", TRANSFER),
            Path("b.h"): within("partita", within("cpu", TRANSFER)),
        }
        self.assertEqual(len(types_defined_twice(sources)), 1)

    def test_allows_what_is_another_type_or_no_definition(self) -> None:
        for code in (
            within("", TRANSFER),
            within("cpu", TRANSFER),
            "struct Transfer;",
            "struct Step {\n  struct Transfer {};\n};",
            "struct Transfer::Part {\n};",
            "template <>\nstruct Transfer<int> {\n};",
        ):
            with self.subTest(code):
                self.assertEqual(self.beside_transfer(within("partita", code)), [])


class OperatorNamesTest(unittest.TestCase):
    def check(self, path: str, code: str) -> list[str]:
        registry = (
            'const bool kRegistered = RegisterOp(\n    "Softmax", info);\n'
            'inline constexpr const char* kConv = "Conv";\n'
            "#define OPS(X) X(Relu) X(Tanh)\n"
        )
        return spelled_operators({Path("ops_info/all.cc"): registry, Path(path): code})

    def test_finds_a_name_however_it_is_registered(self) -> None:
        for name in ("Softmax", "Conv", "Tanh"):
            (finding,) = self.check("planner/a.cc", f'\nif (call.op == "{name}") return;')
            self.assertIn(f"planner/a.cc:2: spells {name}", finding)

    def test_finds_a_test_of_a_part_of_a_name(self) -> None:
        (finding,) = self.check("cost_model/a.cc", 'return call->op.ends_with("Grad");')
        self.assertIn("a part of an operator's name", finding)

    def test_allows_constants_comments_other_words_and_kernel_tables(self) -> None:
        code = 'if (op == ops::kConv) Doing("Planning");  // Not "Conv".'
        self.assertEqual(self.check("program/a.cc", code), [])
        self.assertEqual(self.check("runtime/cpu/backend.cc", '{"Conv", PrepareConv},'), [])


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    failed = len(result.failures) + len(result.errors)
    print(f"{max(result.testsRun - failed, 0)} passed, {failed} failed")
    sys.exit(1 if failed else 0)
