"""Makes the demo's text from partita's own sources, and judges a loss on it."""

import argparse
import json
import math
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("api", "cost_model", "frontend", "graph", "ops_info", "planner", "program", "runtime")


def prepare(folder: Path) -> None:
    """Holds out every tenth file."""
    files = sorted(
        path
        for name in FOLDERS
        for path in (ROOT / name).rglob("*")
        if path.suffix in {".h", ".cc"}
    )
    held_out = files[::10]
    for name, chosen in ("train", [f for f in files if f not in held_out]), ("test", held_out):
        size = (folder / f"{name}.txt").write_bytes(b"".join(f.read_bytes() for f in chosen))
        print(f"{name}.txt: {size:,} bytes from {len(chosen)} source files")


def bigram_entropy(text: bytes) -> float:
    """The least loss, in nats, of any model that sees only the byte before."""
    firsts = Counter(text[:-1])
    pairs = Counter(pairwise(text))
    return -sum(n * math.log(n / firsts[first]) for (first, _), n in pairs.items()) / pairs.total()


def judge(folder: Path) -> None:
    loss = json.loads((folder / "eval.json").read_text())["loss"]
    entropy = bigram_entropy((folder / "test.txt").read_bytes())
    print(f"held-out loss   {loss:.3f} nats a byte\nbigram entropy  {entropy:.3f} nats a byte")
    if not loss < entropy:
        sys.exit("The model has learnt no more than pairs of bytes.")


if __name__ == "__main__":
    actions = {"prepare": prepare, "judge": judge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    actions[arguments.action](arguments.folder)
