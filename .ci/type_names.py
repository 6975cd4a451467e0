"""Finds two types of one name in one namespace.

The compiler sees one file at a time, and the linker silently keeps one type's inline functions for
both. This relies on clang-format's layout: what lies directly in a namespace starts a line.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

# It is compiled by itself while partita runs, and linked with nothing.
NEVER_LINKED = {Path("runtime/cuda/generated/prelude.cuh")}

RAW_STRING = re.compile(r'\bR"(\w*)\(.*?\)\1"', re.DOTALL)
NAMESPACE_OPENS = re.compile(r"(?:inline )?namespace ?([\w:]*) \{ *(?://.*)?$")
# A definition. It leaves out specialisations, and `struct Outer::Inner`, which its class declares.
TYPE = re.compile(
    r"(?:template <[^{;\n]*> )?(?:struct|class|union|enum class|enum struct|enum) "
    r"(?:alignas\(.*\) |\[\[.*\]\] )*(\w+)(?: final)?(?:\s+:\s[^{;]*)?\s\{"
)


def types_in(text: str) -> Iterator[tuple[str, int]]:
    """Yields the full name and the line of each type that is in no unnamed namespace."""
    text = RAW_STRING.sub(lambda string: "\n" * string[0].count("\n"), text)
    namespaces: list[str] = []
    offset = opened_at = 0
    for number, line in enumerate(text.split("\n"), start=1):
        # The end of a namespace that holds one line gets no comment.
        ends_short_one = line == "}" and opened_at > 0 and number <= opened_at + 2
        if opened := NAMESPACE_OPENS.match(line):
            namespaces.append(opened[1])
            opened_at = number
        elif line.startswith("}  // namespace") or ends_short_one:
            namespaces.pop()
            opened_at = 0
        elif all(namespaces) and (defined := TYPE.match(text, offset)):
            yield "::".join([*namespaces, defined[1]]), number
        offset += len(line) + 1


def types_defined_twice(sources: Mapping[Path, str]) -> list[str]:
    places: dict[str, dict[Path, int]] = defaultdict(dict)
    for path in sorted(sources.keys() - NEVER_LINKED):
        for name, line in types_in(sources[path]):
            places[name].setdefault(path, line)  # One file may choose between two with #if.
    return [
        f"{name} is defined in {' and '.join(f'{path}:{line}' for path, line in found.items())}; "
        "rename one, or put it in an unnamed namespace"
        for name, found in places.items()
        if len(found) > 1
    ]
