"""Time and memory of preparing data, and of reaching the first step, on generated data of COCO's size and of a tenth.

The annotations are in Karpathy's layout, with five captions per image from a Zipf distribution over 28,000 words. The
images are a few pixels each and the encoder has no weights, so this measures all but the backbone.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import CAPTIONRL, command, header, isolated, row
from benchmarks.steps import Bench
from benchmarks.workload import made_up_words

COCO_IMAGES = 123_287
PREPARE_TEXT = """
import sys
from datamodules.prepared import DataSettings, PreparedData
PreparedData(DataSettings(sys.argv[1], cache_dir=sys.argv[2])).fingerprint
"""
# Leaves as the first step starts.
FIRST_STEP = """
import os, sys
from experiments.cli.commands import main
from lightning_modules.rl.module import RlModule
RlModule.training_step = lambda *_: os._exit(0)
main()
"""


def write_data(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    words = made_up_words(28_000)
    chances = np.arange(1, len(words) + 1) ** -1.3
    lengths = 7 + rng.poisson(3.5, (count, 5))
    stream = iter(rng.choice(len(words), lengths.sum(), p=chances / chances.sum()).tolist())
    (folder / "train2014").mkdir(parents=True)
    images = []
    for number in range(count):
        captions = [[words[next(stream)] for _ in range(length)] for length in lengths[number]]
        sentences = [{"tokens": tokens, "raw": " ".join(tokens).capitalize() + "."} for tokens in captions]
        name, split = f"COCO_train2014_{number:012}.png", {0: "val", 1: "test"}.get(number % 25, "train")
        Image.frombytes("RGB", (2, 2), rng.bytes(12)).save(folder / "train2014" / name)
        images.append(dict(filepath="train2014", filename=name, cocoid=number, split=split, sentences=sentences))  # noqa: C408
    (folder / "dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))


def time_preparation(_: Bench) -> None:
    header(
        "images", "text, vocabulary and IDF", "filling the store, and one XE step", "a later run, to RL's first step"
    )
    for count in (COCO_IMAGES // 10, COCO_IMAGES):
        with tempfile.TemporaryDirectory() as scratch:
            data, cache = Path(scratch, "data"), Path(scratch, "cache")
            isolated(write_data, data, count)
            keys = [f"data={data}", f"cache_dir={cache}", f"runs_dir={scratch}/runs", "size=small", "encoder=patches"]
            keys += ["image_size=16", "trainer.max_steps=1", "trainer.limit_val_batches=1"]
            row(
                f"{count:,}",
                command(sys.executable, "-c", PREPARE_TEXT, data, cache),
                command(CAPTIONRL, "train", "pretrain-xe", *keys),
                command(sys.executable, "-c", FIRST_STEP, "train", "rl-scst", *keys),
            )
