"""Turns Fashion-MNIST's IDX files into train.safetensors and test.safetensors."""

import argparse
import gzip
import json
import math
import struct
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
UNSIGNED_BYTES = b"\x00\x00\x08"  # An IDX file's first bytes; the next is its number of dimensions.


class Bytes(NamedTuple):
    """A uint8 tensor."""

    shape: tuple[int, ...]
    data: bytes


def read_idx(path: Path) -> Bytes:
    try:
        raw = gzip.decompress(path.read_bytes())
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
    except (OSError, EOFError, IndexError, struct.error, zlib.error) as error:
        sys.exit(
            f"{path}: {error}\nInstall dataset-fashion-mnist, or name a folder with its files."
        )
    data = raw[4 + 4 * len(shape) :]
    if not raw.startswith(UNSIGNED_BYTES) or len(data) != math.prod(shape):
        sys.exit(f"{path}: is not a whole IDX file of bytes; copy it again.")
    return Bytes(shape, data)


def write_safetensors(path: Path, tensors: dict[str, Bytes]) -> None:
    entries, end = {}, 0
    for name, (shape, data) in tensors.items():
        entries[name] = {"dtype": "U8", "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    header = json.dumps(entries).encode()
    body = b"".join(tensor.data for tensor in tensors.values())
    path.write_bytes(struct.pack("<Q", len(header)) + header + body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write to")
    parser.add_argument("source", type=Path, nargs="?", default=DEBIAN_FOLDER)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for name, prefix in (("train", "train"), ("test", "t10k")):
        tensors = {
            "images": read_idx(args.source / f"{prefix}-images-idx3-ubyte.gz"),
            "labels": read_idx(args.source / f"{prefix}-labels-idx1-ubyte.gz"),
        }
        write_safetensors(args.output / f"{name}.safetensors", tensors)


if __name__ == "__main__":
    main()
