"""Whole commands, imports included, and feature extraction beside its bare backbone."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.measure import CAPTIONRL, command, header, isolated, row, seconds_of
from benchmarks.steps import Bench
from benchmarks.workload import SPLITS
from captionrl.runtime.allocator import keep_freed_memory
from captionrl.runtime.precision import FULL
from experiments.config.plan import plan
from experiments.training.runner import Runner, train

BACKBONES = ("resnet50.a1_in1k", "vit_base_patch32_clip_quickgelu_224.openai")
PHOTOS, EXTRACTED = 1000, 256
DECODINGS = {
    "greedy": ["beta=1"],
    "lookahead": [],
    "a beam of 3": ["beta=1", "beam_size=3"],
    "lookahead and a beam of 3": ["beam_size=3"],
    "6 beams in 3 groups": ["beta=1", "beam_size=6", "beam_groups=3"],
    "minimum risk among 32 samples": ["beta=1", "risk_samples=32"],
}


def photos(bench: Bench) -> Path:
    """JPEGs of COCO's usual size. Their content makes no difference to a backbone's time."""
    folder, rng = bench.folder / "photos", np.random.default_rng(0)
    if not (folder / "captions.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(PHOTOS):
            picture = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
            picture.resize((640, 480)).save(folder / f"{number}.jpg", quality=90)
        (folder / "captions.json").write_text(json.dumps({f"{n}.jpg": ["a photo"] for n in range(EXTRACTED)}))
    return folder


def time_commands(bench: Bench) -> None:
    folder, data = photos(bench), bench.folder / "data"
    guided, reader = isolated(trained_models, bench)
    header("command", "time, peak memory")
    row("`--help`", command(CAPTIONRL, "--help"))
    row("`inspect`", command(CAPTIONRL, "inspect", data))
    row("`caption`, one photo", command(CAPTIONRL, "caption", reader, folder / "0.jpg"))
    row(f"`caption`, {PHOTOS:,} photos", command(CAPTIONRL, "caption", reader, folder))
    for name, keys in DECODINGS.items():
        row(f"`evaluate`, {SPLITS['test']} images, {name}", command(CAPTIONRL, "evaluate", guided, *keys))
    images = json.loads((data / "dataset_coco.json").read_text())["images"]
    for split in ("test", "train"):
        chosen = [image for image in images if image["split"] == split]
        predictions = [{"image_id": image["cocoid"], "caption": image["sentences"][0]["raw"]} for image in chosen]
        (path := bench.folder / "predictions.json").write_text(json.dumps(predictions))
        row(f"`score`, {len(chosen):,} images", command(CAPTIONRL, "score", path, data))


def trained_models(bench: Bench) -> tuple[str, Path]:
    """One with a sentence policy for the generated data, and one that reads photos with a ResNet-50."""
    recipe, keys = bench.stage("MLPR", "topdown")
    guided = bench.trained(recipe, keys | {"batch_size": 8, "trainer.max_steps": 3})
    scenes = {"data": "scenes", "scene_count": 32, "encoder": BACKBONES[0], "encoder_weights": "random"}
    return guided, train("pretrain-xe", bench.keys | scenes | {"trainer.max_steps": 40})[-1].folder.path


def time_extraction(bench: Bench) -> None:
    header("backbone", "bare, images/s", "`prepare`, images/s", "share", "times as fast as in fp32")
    for name in BACKBONES:
        works = (_bare_rate, bench), (_extraction_rate, bench), (_extraction_rate, replace(bench, precision=FULL))
        rates = {work: median(isolated(*work, name) for _ in range(3)) for work in dict.fromkeys(works)}
        bare, ours, in_fp32 = map(rates.__getitem__, works)
        row(name, f"{bare:.1f}", f"{ours:.1f}", f"{ours / bare:.0%}", f"{ours / in_fp32:.1f}")


@torch.no_grad()
def _bare_rate(bench: Bench, name: str) -> float:
    """On tensors that are ready, in the batch size that suits it best."""
    keep_freed_memory()
    model = timm.create_model(name, num_classes=0).eval().to(bench.device, memory_format=torch.channels_last)
    pixels = torch.randn(64, 3, 224, 224, device=bench.device).to(memory_format=torch.channels_last)
    sizes = (8, 32, 32) if bench.device == "cpu" else (64, 64)
    with torch.autocast(bench.device, torch.bfloat16, enabled=bench.precision != FULL):
        return max(64 / seconds_of(lambda n=n: [model(part).sum().item() for part in pixels.split(n)]) for n in sizes)


def _extraction_rate(bench: Bench, name: str) -> float:
    """From files to the store, at all three levels. The time to build the backbone is taken off."""
    with tempfile.TemporaryDirectory() as cache:
        keys = {"data": str(photos(bench) / "captions.json"), "cache_dir": cache, "size": "small"}
        keys |= {"encoder": name, "encoder_weights": "random", "encoder_precision": bench.precision}
        runner = Runner(plan("rl-haf", bench.keys | keys))
        building = min(seconds_of(lambda: timm.create_model(name)) for _ in range(2))
        return EXTRACTED / (seconds_of(runner.prepare) - building)
