"""Time and memory of preparing data, and of reaching the first step, on generated data of COCO's size and of a tenth.

    python benchmarks/coco_scale.py [--images 123287]

The annotations are in Karpathy's layout, with five captions per image from a Zipf distribution over 28,000 words. The
images are a few pixels each and the encoder has no weights, so this measures all but the backbone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

PREPARE_TEXT = """
import sys
from datamodules.prepared import DataSettings, PreparedData
PreparedData(DataSettings(sys.argv[1], cache_dir=sys.argv[2])).fingerprint
"""
# Leaves as the first step starts.
FIRST_STEP = """
import os, sys
from experiments.cli import main
from lightning_modules.rl import RlModule
RlModule.training_step = lambda *_: os._exit(0)
main()
"""


def write_data(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    syllables = ["".join(pair) for pair in product("bdfgklmnprst", "aiu")]
    words = ["".join(parts) for parts in product(syllables, repeat=3)][:28_000]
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


def measure(*command: object) -> str:
    start = time.perf_counter()
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, env=os.environ | {"WANDB_MODE": "offline"}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=123_287)
    whole, captionrl = parser.parse_args().images, Path(sys.executable).with_name("captionrl")
    for count in (whole // 10, whole):
        with tempfile.TemporaryDirectory() as scratch:
            data, cache = Path(scratch, "data"), Path(scratch, "cache")
            # In a child, or this process's memory would count in those that it forks.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_data, data, count).result()
            keys = [f"data={data}", f"cache_dir={cache}", f"runs_dir={scratch}/runs", "size=small", "encoder=patches"]
            keys += ["image_size=16", "trainer.max_steps=1", "trainer.limit_val_batches=1"]
            print(
                f"{count:,} images, text, vocabulary and IDF:", measure(sys.executable, "-c", PREPARE_TEXT, data, cache)
            )
            print(f"{count:,} images, extraction and one XE step:", measure(captionrl, "train", "pretrain-xe", *keys))
            print(
                f"{count:,} images, to RL's first step:",
                measure(sys.executable, "-c", FIRST_STEP, "train", "rl-scst", *keys),
                flush=True,
            )


if __name__ == "__main__":
    main()
