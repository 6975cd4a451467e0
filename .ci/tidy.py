"""Runs clang-tidy on many sources at a time, and remembers those that passed.

Most of a source's time goes to its headers and their templates. Sources that are joined into one
text pay for those once. Whatever is found in a joined text is confirmed on the source alone.
"""

import hashlib
import os
import re
import subprocess
import tempfile
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

GENERATED = Path("bazel-bin")
SETTINGS = [Path(".clang-tidy"), Path("third_party/environments/linters.yml")]
LARGEST_BATCH = 24

INCLUDE = re.compile(r'^\s*#\s*(?:include|define HWY_TARGET_INCLUDE) "([^"]+)"', re.MULTILINE)
# clang-format starts a line with a word only for a declaration at namespace scope.
DECLARATION = re.compile(
    r"^(?:(?:struct|class|enum class|enum) (\w+)"
    r"|(TEST\w*\(.*)"
    r"|(?=\w)(?!INSTANTIATE_|static_assert).*?\b(?<!::)(?!namespace)(\w+)(?:\(|\[|\{| =|;))",
    re.MULTILINE,
)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.MULTILINE | re.DOTALL)
USING = re.compile(r"^\s*using [\w:]*::(\w+);", re.MULTILINE)
MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)


@cache
def text_of(path: Path) -> str:
    return path.read_text()


@cache
def direct_includes(path: Path) -> list[Path]:
    names = INCLUDE.findall(text_of(path))
    candidates = (folder / name for name in names for folder in (Path(), GENERATED))
    return [candidate for candidate in candidates if candidate.exists()]


@cache
def reached_from(source: Path) -> set[Path]:
    seen, pending = {source}, [source]
    while pending:
        found = set(direct_includes(pending.pop())) - seen
        seen |= found
        pending += found
    return seen


@cache
def declared_in(text: str) -> frozenset[str]:
    return frozenset("".join(groups) for groups in DECLARATION.findall(text))


def own_names(source: Path) -> set[str]:
    """What another source may declare too, in another sense."""
    text = text_of(source)
    names = {name for part in UNNAMED_NAMESPACE.findall(text) for name in declared_in(part)}
    # Constants, main and stand-ins for C libraries.
    return names | {name for name in declared_in(text) if name[0].islower()}


def must_stay_alone(source: Path) -> bool:
    text = text_of(source)
    # Another source's use of the name would hide that this one does not use it.
    unused = any(len(re.findall(rf"\b{name}\b", text)) == 1 for name in USING.findall(text))
    leaves_macros = any(f"#undef {name}" not in text for name in MACRO.findall(text))
    return unused or leaves_macros or "HWY_TARGET_INCLUDE" in text


@dataclass
class Batch:
    sources: list[Path] = field(default_factory=list)
    own: set[str] = field(default_factory=set)
    visible: set[str] = field(default_factory=set)


def batches(sources: list[Path], size: int) -> list[list[Path]]:
    """Neighbours share the most headers, so each source joins the last batch that it suits."""
    alone: list[list[Path]] = []
    joined: list[Batch] = []
    for source in sorted(sources):
        if must_stay_alone(source):
            alone.append([source])
            continue
        own = own_names(source)
        visible = {name for path in reached_from(source) for name in declared_in(text_of(path))}
        for batch in reversed(joined):
            if len(batch.sources) < size and not (own & batch.visible or visible & batch.own):
                break
        else:
            joined.append(batch := Batch())
        batch.sources.append(source)
        batch.own |= own
        batch.visible |= visible
    return sorted([batch.sources for batch in joined] + alone, key=len, reverse=True)


def join(sources: list[Path]) -> tuple[str, list[int]]:
    """Also gives each source's first line. Some checks would pass over a source in an #include."""
    lines: list[str] = []
    starts = []
    for source in sources:
        included = {line.split()[1] for line in lines if line.startswith("#include ")}
        own = text_of(source).splitlines()
        starts.append(len(lines) + 1)
        for line in own:
            repeats = line.startswith("#include ") and line.split()[1] in included
            lines.append("" if repeats and own.count(line) == 1 else line)
    return "\n".join(lines) + "\n", starts


@dataclass
class Tidy:
    flags: list[str]
    stamps: Path

    def stamp(self, source: Path) -> Path:
        """Changes whenever the source, a project header that it reaches, or the set-up does."""
        digest = hashlib.sha256(" ".join(self.flags).encode())
        for path in [*SETTINGS, *sorted(reached_from(source))]:
            digest.update(text_of(path).encode())
        return self.stamps / digest.hexdigest()

    def findings(self, file: Path) -> str:
        command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", str(file), "--"]
        result = subprocess.run([*command, *self.flags], capture_output=True, text=True)
        if result.returncode == 0:
            return ""
        return result.stdout or result.stderr or f"{file}: status {result.returncode}"

    def smaller_batches(self, sources: list[Path]) -> list[list[Path]]:
        """Empty if the sources pass together. Otherwise those with a finding are set apart."""
        text, starts = join(sources)
        with tempfile.NamedTemporaryFile("w", suffix=".cc") as file:
            file.write(text)
            file.flush()
            if not (findings := self.findings(Path(file.name))):
                return []
        lines = re.findall(rf"^{re.escape(file.name)}:(\d+):\d+: error", findings, re.MULTILINE)
        blamed = {sources[bisect_right(starts, int(line)) - 1] for line in lines}
        if not blamed:
            return [sources[: len(sources) // 2], sources[len(sources) // 2 :]]
        rest = [source for source in sources if source not in blamed]
        return [[source] for source in sorted(blamed)] + [rest] * bool(rest)

    def check(self, sources: list[Path]) -> bool:
        if len(sources) == 1:
            if findings := self.findings(sources[0]):
                print(findings, flush=True)
                return False
        elif smaller := self.smaller_batches(sources):
            return all([self.check(batch) for batch in smaller])
        for source in sources:
            self.stamp(source).touch()
        return True

    def check_all(self, sources: list[Path]) -> bool:
        self.stamps.mkdir(parents=True, exist_ok=True)
        changed = [source for source in sources if not self.stamp(source).exists()]
        cores = len(os.sched_getaffinity(0))
        size = min(LARGEST_BATCH, -(-len(changed) // cores))
        with ThreadPoolExecutor(cores) as pool:
            return all(list(pool.map(self.check, batches(changed, size))))
