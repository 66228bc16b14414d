"""A pretrained model's steps and extraction on generated photos, alone or beside TRL. It downloads the model."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.measure import header, isolated, row
from benchmarks.steps import STILL, Bench, Timing, time_stage
from benchmarks.trl_peer import time_trl
from captionrl.encoders import make_encoder
from captionrl.runtime.allocator import keep_freed_memory
from datamodules.prepared import DataSettings, PreparedData

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHARED = {"model": MODEL, "lora.rank": 16, "samples": 5, "max_length": 16}
IMAGES = 4  # in a step
SPLITS = ["train"] * 12 + ["val", "test"]
WORDS = ("a", "the", "dog", "child", "red", "small", "runs", "sits", "on", "near", "grass", "water", "with", "ball")


def time_pretrained(bench: Bench, with_trl: bool) -> None:
    photos = bench.folder / "photos"
    write_photos(photos)
    data = {"data": str(photos), "model": MODEL, "max_length": SHARED["max_length"]}
    xe = data | {"lora.rank": SHARED["lora.rank"]}
    untuned = isolated(bench.trained, "vlm-xe", xe | {"optimiser.lr": STILL, "trainer.max_steps": 1})
    rl = data | {"start_from": untuned, "samples": SHARED["samples"], "sampling.temperature": 1}
    ours = {
        "RL": isolated(time_stage, bench, "rl-vlm", rl, IMAGES),
        "XE": isolated(time_stage, bench, "vlm-xe", xe, IMAGES),
    }
    extraction = isolated(time_extraction, bench, photos)
    header("side", "step", "time", "sample length", "memory above imports")
    row("ours", "extracting its images", f"{IMAGES * extraction:.2f} s", "", "")
    for method, timing in ours.items():
        row("ours", method, *_cells(timing, "words"))
    for method in ours if with_trl else ():
        row("TRL", method, *_cells(isolated(time_trl, bench, photos, method, IMAGES, SHARED), "tokens"))


def write_photos(folder: Path) -> None:
    """Of Flickr's usual size, with five references of eleven words."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, entries = np.random.default_rng(0), []
    for number, split in enumerate(SPLITS):
        Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((500, 375)).save(
            folder / f"{number}.jpg"
        )
        captions = [" ".join(rng.choice(WORDS, 11)) + "." for _ in range(5)]
        entries.append({"image": f"{number}.jpg", "captions": captions, "split": split})
    (folder / "captions.json").write_text(json.dumps(entries))


def time_extraction(bench: Bench, photos: Path) -> float:
    """Seconds per image, from its file to the tensors that are stored."""
    keep_freed_memory()
    data = PreparedData(DataSettings(str(photos), model=MODEL, cache_dir=bench.keys["cache_dir"]))
    encoder = make_encoder(data.encoder).to(torch.device(bench.device))
    ends = [bench.now() for _ in encoder.encode(sorted(photos.glob("*.jpg")))]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def _cells(timing: Timing, unit: str) -> list[str]:
    length = f"{timing.words:.1f} {unit}" if timing.words else ""
    return [f"{timing.seconds:.2f} s", length, f"{timing.megabytes:.0f} MB"]
