"""Training steps through `train`, with loading, the reward, Lightning and logging, at the width of the papers."""

import json
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import header, isolated, peak_megabytes, row, seconds_of
from captionrl.networks.decoders import DECODERS
from captionrl.runtime import cuda_graphs
from captionrl.runtime.allocator import keep_freed_memory
from experiments.training.runner import train

WIDTH = 512
COUNTED = 1  # steps after the timed ones, whose matrix products are counted
STILL = 1e-7  # a learning rate at which captions keep their lengths
BATCHES = (10, 32)
STAGES = [
    *(("XE", decoder) for decoder in DECODERS),
    *(("SCST", decoder) for decoder in DECODERS),
    ("SCST without dropout", "transformer"),
    *((method, "cnn-rnn") for method in ("leave-one-out", "KL and entropy", "MLPR")),
    ("MLPR", "attention"),
    ("SN + REN", "haf"),
    ("embedding", ""),
    ("SN", ""),
]


class Warming(NamedTuple):
    steps: int
    images: int
    rate: float


WARMING = Warming(60, 8, 2e-3)  # enough training to learn where captions end


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # the peak: of a GPU's memory, or of the process's above what the imports took
    words: float | None = None  # per sampled caption
    flops: float = 0.0


@dataclass(frozen=True)
class Bench:
    folder: Path  # keeps the generated data and the briefly trained models
    steps: int = 10
    device: str = "cpu"
    precision: str = "32-true"
    same_allocator: bool = False  # the peer's process keeps freed memory too

    @property
    def warm_up(self) -> int:
        """Steps before the timed ones. On a GPU, each length of the references first needs its CUDA graphs."""
        return 20 if self.device == "cuda" else 2

    def peak_megabytes(self) -> float:
        return torch.cuda.max_memory_reserved() / 1e6 if self.device == "cuda" else peak_megabytes()

    @property
    def keys(self) -> dict[str, Any]:
        data = {"data": str(self.folder / "data"), "cache_dir": str(self.folder / "cache"), "min_count": 1}
        trainer = {"accelerator": self.device, "limit_val_batches": 0, "enable_progress_bar": False}
        return data | {"runs_dir": str(self.folder / "runs")} | {f"trainer.{k}": v for k, v in trainer.items()}

    def trained(self, recipe: str, keys: Mapping[str, Any]) -> str:
        return str(train(recipe, self.keys | keys)[-1].folder.path)

    def policy(self, decoder: str) -> str:
        """A model that has learnt where captions end."""
        optimiser = {"optimiser.lr": WARMING.rate, "optimiser.schedule": "cosine", "optimiser.warmup_steps": 5}
        keys = {"decoder": decoder, "batch_size": WARMING.images, "trainer.max_steps": WARMING.steps, "max_length": 20}
        return self.trained("pretrain-xe", keys | optimiser)

    def judge(self, recipe: str) -> str:
        return self.trained(recipe, {"reader.hidden": WIDTH, "batch_size": 8, "trainer.max_steps": 1})

    def stage(self, method: str, decoder: str) -> tuple[str, dict[str, Any]]:
        """The recipe and the keys of one stage. What it starts from is trained on first use."""
        if method == "XE":
            return "pretrain-xe", {"decoder": decoder}
        if method in ("embedding", "SN"):
            return f"pretrain-{method.lower()}", {"reader.hidden": WIDTH}
        start = {"start_from": self.policy(decoder)}
        if method == "MLPR":
            network = self.judge("pretrain-embedding")
            return "rl-mlpr", start | {"sentence_policy.hidden": WIDTH, "rewards.vision_language.network": network}
        if method == "SN + REN":
            return "rl-haf", start | {"rewards.sn.network": self.judge("pretrain-sn")}
        regularised = {"kl": 0.01, "entropy": 0.01, "sample_dropout": False}
        changes = {"SCST": {}, "leave-one-out": {"baseline": method}, "KL and entropy": regularised}
        changes["SCST without dropout"] = {"sample_dropout": False}
        return "rl-scst", start | changes[method]

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def time_stage(
    bench: Bench,
    recipe: str,
    keys: Mapping[str, Any],
    images: int,
    as_command: bool = True,
    count_products: bool = False,
) -> Timing:
    """`count_products` takes further steps under torch's counter, which fails on a pretrained model's frozen head."""
    if as_command:
        keep_freed_memory()
    idle, ends, peaks, counter = bench.peak_megabytes(), [], [], FlopCounterMode(display=False)
    timed, steps = bench.warm_up + bench.steps, count(1)
    last = timed + COUNTED if count_products else timed

    def after_step(*_: Any) -> None:
        step = next(steps)
        if step in (bench.warm_up, timed):  # between them, the host may run ahead of a GPU
            ends.append(bench.now())
            peaks.append(bench.peak_megabytes())
        if step == timed and count_products:
            counting.enter_context(patch.dict(os.environ, {cuda_graphs.SWITCH: "0"}))  # a replay hides its products
            counting.enter_context(counter)

    with tempfile.TemporaryDirectory() as runs, ExitStack() as counting, register_optimizer_step_post_hook(after_step):
        own = {"runs_dir": runs, "batch_size": images, "optimiser.lr": STILL, "trainer.max_steps": last}
        (outcome,) = train(recipe, bench.keys | dict(keys) | own | {"trainer.precision": bench.precision})
        curves = list(map(json.loads, outcome.folder.curves.read_text().splitlines()))
    lengths = [values["samples/length"] for values in curves if "samples/length" in values]
    seconds = (ends[1] - ends[0]) / bench.steps
    flops = counter.get_total_flops() / COUNTED
    return Timing(seconds, peaks[1] - idle, fmean(lengths) if lengths else None, flops)


def time_steps(bench: Bench) -> None:
    isolated(_time_steps, bench)  # one process for all, since importing takes longer than timing


def _time_steps(bench: Bench) -> None:
    limit = matrix_product_limit(bench)
    print(f"\nThe matrix-product limit is {limit / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads.")
    header("step", "decoder", *(f"{images} images: time, share of the limit" for images in BATCHES))
    for method, decoder in STAGES:
        timings = [time_stage(bench, *bench.stage(method, decoder), images, count_products=True) for images in BATCHES]
        row(method, decoder, *(f"{1000 * t.seconds:.0f} ms, {t.flops / t.seconds / limit:.0%}" for t in timings))


def matrix_product_limit(bench: Bench) -> float:
    """Operations per second in a large product."""
    dtype = torch.bfloat16 if "bf16" in bench.precision else torch.float32
    side = 8192 if bench.device == "cuda" else 2048
    a, b, out = torch.randn(3, side, side, dtype=dtype, device=bench.device)
    return 2 * side**3 / min(seconds_of(lambda: torch.mm(a, b, out=out)[0, 0].item()) for _ in range(8))
