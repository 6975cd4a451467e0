"""Reads the code blocks, links and anchors of a Markdown page."""

import re
import textwrap
from dataclasses import dataclass

BLOCK = re.compile(
    r"(?:^<!-- Not run: (?P<mark>[^\n]*?) -->\n+)?"
    r"(?:^```(?P<language>\w*)\n(?P<fenced>.*?)^```$|(?<=\n\n)(?P<indented>(?:    [^\n]*\n+)+))",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Block:
    line: int
    language: str
    code: str
    why_not_run: str | None


def blocks(page):
    """An indented block is shell. A comment `<!-- Not run: REASON -->` may come before any."""
    text = page.read_text()
    for found in BLOCK.finditer(text):
        kind = "indented" if found["indented"] else "fenced"
        language = "sh" if found["indented"] or found["language"] == "bash" else found["language"]
        line = text.count("\n", 0, found.start(kind)) + 1
        yield Block(line, language, textwrap.dedent(found[kind]), found["mark"])


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link
