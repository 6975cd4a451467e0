"""Finds code that knows an operator by its spelling, where it should ask the info class."""

import re
from collections.abc import Mapping
from pathlib import Path

CHECKED = ("api", "cli", "cost_model", "graph", "io", "planner", "program", "runtime")
# Tables of kernels, and models that are written in operators.
EXEMPT = ("runtime/cpu", "runtime/cuda", "api/calibration/probes.cc")

# A call of RegisterOp, a constant of op_names.h, or an entry in a list of scalar_functions.h.
DEFINES_NAME = re.compile(r'(?:\bRegister\w*\(\s*"|\bconst char\* k\w+ = "|\bX\()([A-Z]\w*)')
STRING = re.compile(r'"(\w+)"')
TESTS_PART = re.compile(r"\bop_?(?:\(\))?\.(?:starts_with|ends_with|r?find|substr)\(")
ADVICE = "ask a trait of OpInfo or, for that very operator, use ops_info/op_names.h or ScalarOp"


def is_under(path: Path, folders: tuple[str, ...]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def spelled_operators(sources: Mapping[Path, str]) -> list[str]:
    """`sources` must include ops_info/, where the names come from."""
    names = {
        name
        for path, text in sources.items()
        if path.is_relative_to("ops_info")
        for name in DEFINES_NAME.findall(text)
    }
    findings = []
    for path, text in sources.items():
        if not is_under(path, CHECKED) or is_under(path, EXEMPT):
            continue
        for number, line in enumerate(text.split("\n"), start=1):
            code = line.split("//")[0]
            if TESTS_PART.search(code):
                findings.append(f"{path}:{number}: tests a part of an operator's name; {ADVICE}")
            elif spelled := sorted(names.intersection(STRING.findall(code))):
                findings.append(f"{path}:{number}: spells {', '.join(spelled)}; {ADVICE}")
    return findings
