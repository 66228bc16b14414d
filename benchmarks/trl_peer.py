"""TRL's trainers on the work that `benchmarks.pretrained` times, with their fastest settings that need no vLLM."""

import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
lazy import datasets
lazy import peft
lazy import transformers
lazy import trl

from benchmarks.peer import silenced
from benchmarks.steps import STILL, Bench, Timing
from captionrl.metrics import score_captions
from captionrl.pretrained.loading import fastest_dtype
from captionrl.runtime.allocator import keep_freed_memory
from datamodules.prepared import DEFAULT_PROMPT

WARM_UP = 1  # one of its steps takes up to a minute on a CPU


def time_trl(bench: Bench, photos: Path, method: str, images: int, keys: dict[str, Any]) -> Timing:
    """`keys` are those of our own stage."""
    if bench.same_allocator:
        keep_freed_memory()
    idle, ends = bench.peak_megabytes(), []
    entries = json.loads((photos / "captions.json").read_text())
    with tempfile.TemporaryDirectory() as output:
        settings = {
            "output_dir": output,
            "max_steps": WARM_UP + bench.steps,
            "per_device_train_batch_size": images * keys["samples"],
            "learning_rate": STILL,
            "use_cpu": bench.device == "cpu",
            "bf16": fastest_dtype() == torch.bfloat16,  # as on our side
            "activation_checkpointing": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "disable_tqdm": True,
        }
        trainer = (_grpo if method == "RL" else _sft)(photos, entries, settings, keys)
        with silenced(), register_optimizer_step_post_hook(lambda *_: ends.append(bench.now())):
            trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    seconds = (ends[-1] - ends[WARM_UP - 1]) / bench.steps
    return Timing(seconds, bench.peak_megabytes() - idle, fmean(lengths) if lengths else None)


def _grpo(photos: Path, entries: list[dict[str, Any]], settings: dict[str, Any], keys: dict[str, Any]) -> Any:
    def cider(completions: list[Any], references: list[list[str]], **_: Any) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        return list(map(float, score_captions(texts, references, ["cider"]).per_image["CIDEr"]))

    rows = [_asked(photos, entry) | {"references": entry["captions"]} for entry in entries]
    config = trl.GRPOConfig(
        num_generations=keys["samples"], max_completion_length=keys["max_length"], beta=0.0, **settings
    )
    return trl.GRPOTrainer(reward_funcs=cider, args=config, **_common(rows, keys))


def _sft(photos: Path, entries: list[dict[str, Any]], settings: dict[str, Any], keys: dict[str, Any]) -> Any:
    rows = [
        _asked(photos, entry) | {"completion": [{"role": "assistant", "content": caption}]}
        for entry in entries
        for caption in entry["captions"]
    ]
    return trl.SFTTrainer(args=trl.SFTConfig(max_length=None, **settings), **_common(rows, keys))


def _asked(photos: Path, entry: dict[str, Any]) -> dict[str, Any]:
    image = {"bytes": (photos / entry["image"]).read_bytes(), "path": entry["image"]}
    return {"image": image, "prompt": [{"role": "user", "content": DEFAULT_PROMPT}]}


def _common(rows: list[dict[str, Any]], keys: dict[str, Any]) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(keys["model"], padding_side="left")
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = processor.image_processor.max_image_size
    rank = keys["lora.rank"]
    return {
        "model": transformers.AutoModelForImageTextToText.from_pretrained(keys["model"], dtype=fastest_dtype()),
        "processing_class": processor,
        "peft_config": peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=r".*text_model.*_proj"),
        "train_dataset": _dataset(rows),
    }


def _dataset(rows: list[dict[str, Any]]) -> Any:
    """With a given fingerprint, since the library fails to compute one on Python 3.15."""
    table = datasets.table.InMemoryTable.from_pylist(rows)
    features = datasets.Features.from_arrow_schema(table.schema) | {"image": datasets.Image()}
    return datasets.Dataset(table, datasets.DatasetInfo(features=datasets.Features(features)), fingerprint="photos")
