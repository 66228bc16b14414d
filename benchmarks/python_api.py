"""The Python API in a process that has already imported it, where no command has tuned the allocator."""

import time
from pathlib import Path

from benchmarks.commands import photos, trained_models
from benchmarks.measure import header, isolated, row, seconds_of
from benchmarks.steps import BATCHES, Bench, time_stage
from benchmarks.workload import SPLITS
from captionrl import Captioner
from experiments import evaluate

MANY_PHOTOS = 200


def time_python(bench: Bench) -> None:
    header("from Python", "time")
    isolated(_time_calls, photos(bench), *isolated(trained_models, bench))
    stage = isolated(bench.stage, "SCST", "topdown")
    for images in BATCHES:
        timing = isolated(time_stage, bench, *stage, images, False)
        row(f"`train`, a step of SCST with `topdown`, {images} images", f"{1000 * timing.seconds:.0f} ms")


def _time_calls(folder: Path, guided: str, reader: Path) -> None:
    start = time.perf_counter()
    captioner, files = Captioner.load(reader), [folder / f"{number}.jpg" for number in range(MANY_PHOTOS)]
    row("`Captioner.load`", f"{time.perf_counter() - start:.1f} s")
    row(
        "`Captioner`, one photo",
        f"{1000 * min(seconds_of(lambda: captioner.caption(files[0])) for _ in range(3)):.0f} ms",
    )
    row(f"`Captioner`, {MANY_PHOTOS} photos", f"{seconds_of(lambda: captioner.caption(files)):.1f} s")
    for split in ("test", "train"):
        seconds = seconds_of(lambda split=split: evaluate(guided, {"split": split}))
        row(f"`evaluate`, {SPLITS[split]:,} images, lookahead", f"{seconds:.1f} s")
