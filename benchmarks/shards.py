"""Time and memory of `captionrl prepare` on Parquet files and WebDataset shards, on two ranks.

Each image has one caption. It is a few pixels, padded to a given size, and the encoder has no weights.
"""

import io
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.measure import CAPTIONRL, command, header, isolated, row
from benchmarks.steps import Bench
from benchmarks.workload import made_up_words

PER_SHARD = 10_000
CASES = [("parquet", 10_000, 0), ("parquet", 10_000, 200), ("tar", 10_000, 0), ("tar", 10_000, 200)]
MILLION = [("parquet", 1_000_000, 0)]


def time_shards(_: Bench, cases: list[tuple[str, int, int]] = CASES) -> None:
    header("format", "images", "shards' size", "`prepare`: time, peak memory of a rank")
    for kind, count, kilobytes in cases:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data")
            isolated(write_shards, data, kind, count, kilobytes)
            size = sum(file.stat().st_size for file in data.iterdir())
            keys = [f"data={data}", f"cache_dir={scratch}/cache", "size=small", "encoder=patches", "image_size=16"]
            keys += ["recipe=pretrain-xe", "decoder=fed-lstm", "trainer.accelerator=cpu", "trainer.devices=2"]
            row(kind, f"{count:,}", f"{size / 1e6:,.0f} MB", command(CAPTIONRL, "prepare", *keys))


def time_a_million(bench: Bench) -> None:
    time_shards(bench, MILLION)


def write_shards(folder: Path, kind: str, count: int, kilobytes: int) -> None:
    folder.mkdir()
    rng, words = np.random.default_rng(0), np.array(made_up_words(10_000))
    for first in range(0, count, PER_SHARD):
        samples = _samples(rng, words, range(first, min(first + PER_SHARD, count)), kilobytes)
        path = folder / f"{first // PER_SHARD:05}.{kind}"
        if kind == "parquet":
            rows = [{"image": {"bytes": image, "path": f"{key}.png"}, "text": text} for key, image, text in samples]
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)  # as Hugging Face writes images
            continue
        with tarfile.open(path, "w") as archive:
            for key, image, text in samples:
                for name, contents in ((f"{key}.png", image), (f"{key}.txt", text.encode())):
                    member = tarfile.TarInfo(name)
                    member.size = len(contents)
                    archive.addfile(member, io.BytesIO(contents))


def _samples(
    rng: np.random.Generator, words: np.ndarray, keys: range, kilobytes: int
) -> Iterator[tuple[int, bytes, str]]:
    for key in keys:
        image = io.BytesIO()
        Image.frombytes("RGB", (2, 2), rng.bytes(12)).save(image, "PNG")
        yield key, image.getvalue() + rng.bytes(1000 * kilobytes), " ".join(words[rng.zipf(1.3, 10) % len(words)])
