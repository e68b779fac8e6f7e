"""Writes records in each format, through pandas and the standard library."""

import bz2
import gzip
import lzma
import random

import pandas as pd
import pyarrow as pa

from rematlab.loop.data import Data
from rematlab.loop.setup import tokenizers_of
from rematlab.spec.config import Source
from rematlab.spec.training import load_training

WRITERS = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
}
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
WORDS = [
    "the",
    "a",
    "tensor",
    "keep",
    "Recompute",
    "x1",
    "2048",
    "1234567",
    "naïve",
    "記憶",
    "it's",
    "don't",
    ",",
    ".",
    "(",
    ")",
    "==",
    "_",
]


def write(path, **columns):
    """A file such as a.csv or a.csv.gz."""
    kind, *packing = path.name.lower().split(".")[1:]
    plain = path.with_name("plain.tmp")
    WRITERS[kind](pd.DataFrame(columns), plain)
    content = plain.read_bytes()
    plain.unlink()
    path.write_bytes(PACKERS[packing[0]](content) if packing else content)


def prose(words, seed=0):
    rng = random.Random(seed)
    gaps = rng.choices([" ", "", "\n", "  ", "\n\n    ", "\t"], [30, 4, 3, 1, 1, 1], k=words)
    return "".join(word + gap for word, gap in zip(rng.choices(WORDS, k=words), gaps, strict=True))


def load(folder, data, said=None, **more):
    model = {"name": "byte_lm", "vocab": 2**16}
    values = {"model": model, "steps": 1, "seq_len": 4096, "batch_size": 1, "held_out": 0}
    config = load_training(Source("test", values | {"data": data} | more, folder))
    return Data(config, tokenizers_of(config), ([] if said is None else said).append)


def texts_in(row):
    """The documents of a row of bytes."""
    tokens = row["targets"][row["weights"]].tolist()
    return bytes(0xFF if token == 256 else token for token in tokens).split(b"\xff")[:-1]


def documents(folder, data, said=None, **more):
    """What a run trains on, if that fits one example."""
    (row,) = load(folder, data, said, **more).train_rows(0, range(1))
    return [text.decode() for text in texts_in(row)]


def pairs(folder, data, count, said=None, **more):
    """The distinct pairs of the first rows, sorted."""
    rows = load(folder, data, said, model="reformer", seq_len=32, **more).train_rows(
        0, range(count)
    )
    sources = (bytes(row["source"][row["source_mask"]][:-1].tolist()) for row in rows)
    both = zip(sources, rows, strict=True)
    return sorted({(source.decode(), texts_in(row)[0].decode()) for source, row in both})
