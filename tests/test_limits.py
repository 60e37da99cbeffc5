"""A small file may stand for a huge one. Past a limit, it is refused before it takes the memory."""

import gzip
import json
import struct
import tracemalloc

import pytest

from tests.commands import refusal
from tests.pipelines.photos import photo, write_tree

TABLE = "4,000,000 rows, 10,000 columns and 20,000,000 cells"
ITEMS, FIELDS = "limits are 2,000,000 and 1 GiB", "more than 1,000,000 operators"


def idx(*shape):
    labels = gzip.compress(struct.pack(">2I", 2049, shape[0]) + bytes(min(shape[0], 10**7)), 1)
    return {"train-images-idx3-ubyte": struct.pack(">4I", 2051, *shape), "train-labels-idx1-ubyte.gz": labels}


def field(number, content):
    """Protobuf's encoding, with the length in four bytes."""
    length = [len(content) >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | 2, *length]) + content


def safetensors(count):
    header = json.dumps({n: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} for n in range(count)}).encode()
    return struct.pack("<Q", len(header)) + header + b"\0"


FILES = {
    "empty images": (lambda: idx(10**7, 0, 0), ITEMS),
    "huge images": (lambda: idx(9, 60_000, 60_000), ITEMS),
    "a pickle of lists": (lambda: {"data_batch_1": b"]" * 3_000_000 + b".", "batches.meta.txt": "a"}, ITEMS),
    "rows": (lambda: {"labels.csv": "a,b\n" * 5_000_000}, TABLE),
    "columns": (lambda: {"labels.csv": "a.jpg" + ",12" * 3_000_000}, TABLE),
    "cells": (lambda: {"labels.csv": ("a.jpg" + "," * 999 + "\n") * 21_000}, TABLE),
    "one long row": (lambda: {"labels.csv": "a.jpg" + ",1" * 9000 + "\n" + "a.jpg,b\n" * 30_000}, TABLE),
    "spaces": (lambda: {"labels.txt": "a.jpg" + " 1" * 300_000}, TABLE),
    "lists in JSON": (lambda: {"labels.json": '[{"a": [' + "[]," * 5_000_000 + "1]}]"}, TABLE),
    "keys in JSON": (lambda: {"metadata.jsonl": "".join(f'{{"k{n}": 1}}\n' for n in range(9000))}, TABLE),
    "a dotted key": (lambda: {"a.toml": "a" + ".a" * 45_000 + "=1\n"}, "at most 500 dots"),
    "nodes": (lambda: {"a.onnx": field(7, b"\x0a\0" * 1_100_000)}, FIELDS),
    "attributes": (lambda: {"a.onnx": field(7, field(1, b"\x2a\0" * 1_100_000))}, FIELDS),
    "tensors": (lambda: {"a.safetensors": safetensors(400_000)}, "longer than 20 MB"),
    "a sum for a class": (lambda: {"a.py": "['a', " + "1+" * 1_100_000 + "1]"}, "at most 2 MB"),
}


@pytest.mark.parametrize("case", FILES)
def test_the_limit_is_named(case, tmp_path, monkeypatch):
    make, limit = FILES[case]
    monkeypatch.chdir(write_tree(tmp_path, (files := make()) | {"a.jpg": photo(0)}))
    name = next(iter(files))
    words = {
        "a.toml": ["info", name],
        "a.onnx": ["import", name, "--out", "a.h5"],
        "a.safetensors": ["import", name, "--out", "a.h5"],
        "a.py": ["import", "a.onnx", "--classes", name, "--out", "a.h5"],
    }.get(name, ["prepare", "--imagenet", "."])
    if limit == TABLE:  # tracing slows the other parsers tenfold
        tracemalloc.start()
    try:
        assert limit in refusal(*words)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit != TABLE or 0 < peak < 200e6


def test_only_a_command_with_a_batch_advises_a_smaller_one(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr("alexnet_cupy.pipelines.dataset.prepare.prepare", fail)
    monkeypatch.setattr("alexnet_cupy.pipelines.jobs.data.open_ensemble", fail)
    assert "--batch-size" not in refusal("prepare", "--imagenet", tmp_path)
    assert "Lower --batch-size" in refusal("predict", tmp_path)
