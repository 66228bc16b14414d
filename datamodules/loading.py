"""Which images make up each batch, and reading them."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from captionrl.errors import UserError
from datamodules.batch import Batch
from datamodules.corpus import Corpus
from datamodules.features.device_level import DeviceLevel
from datamodules.features.extraction import RankShard
from datamodules.features.store import LevelReader
from datamodules.records import ImageFiles, ImageRecord


class BatchIndices(NamedTuple):
    images: list[int]  # of all ranks
    share: slice  # this rank's


class ResumePosition(NamedTuple):
    epoch: int
    batch: int


START = ResumePosition(0, 0)
MOST_WORKERS = 4


class BatchReader[L: LevelReader | DeviceLevel](Dataset[Batch]):
    def __init__(
        self,
        images: Sequence[ImageRecord],
        corpus: Corpus,
        levels: Mapping[str, L],
        files: ImageFiles | None = None,
    ) -> None:
        self.images, self.corpus, self.levels, self.files = images, corpus, levels, files

    @torch.autocast("cpu", enabled=False)  # a step may read batches too, and bf16 autocast cannot stack float16
    def __getitem__(self, draw: BatchIndices) -> Batch:
        mine = draw.images[draw.share]
        return Batch(
            index=torch.tensor(mine),
            features={name: level.read(mine) for name, level in self.levels.items()},
            image_ids=[self.images[i].id for i in mine],
            texts=[self.images[i].captions for i in mine],
            all_references=self.corpus.references(torch.tensor(draw.images)),
            share=draw.share,
            files=self.files and self.files.of(mine),
        )


class _ShardedSampler(DistributedSampler[BatchIndices]):
    """Lightning would divide any other sampler among the ranks once more, and so drop most of the data."""

    def __init__(self) -> None:
        self.epoch, self.shuffle = 0, False


class TrainingSampler(_ShardedSampler):
    """Whole batches in an order that follows from the seed and the epoch, whatever the number of ranks."""

    def __init__(
        self,
        images: Sequence[int],
        batch_size: int,
        seed: int,
        share: RankShard,
        start: ResumePosition = START,
        at_least: int = 1,
    ) -> None:
        super().__init__()
        self.images, self.batch_size, self.seed = images, min(batch_size, len(images)), seed
        self.per_pass = len(images) // self.batch_size
        self.passes = math.ceil(at_least / self.per_pass)  # or a recipe's few epochs would leave small data untrained
        self.start, self.epoch = start, start.epoch  # workers read ahead before Lightning sets the epoch
        if self.batch_size < share.ranks:
            raise UserError(f"A batch of {self.batch_size} images cannot be shared by {share.ranks} ranks.")
        self.share = slice(*(self.batch_size * rank // share.ranks for rank in (share.rank, share.rank + 1)))

    def __len__(self) -> int:
        return self.passes * self.per_pass

    def __iter__(self) -> Iterator[BatchIndices]:
        rng, used = np.random.default_rng([self.seed, self.epoch]), self.per_pass * self.batch_size
        order = np.stack([rng.permutation(self.images)[:used] for _ in range(self.passes)])
        done = self.start.batch if self.epoch == self.start.epoch else 0
        for batch in order.reshape(len(self), -1)[done:]:
            yield BatchIndices(batch.tolist(), self.share)


class OrderedSampler(_ShardedSampler):
    """The batches that one process would read, given to the ranks in turn."""

    def __init__(self, images: Sequence[int], batch_size: int, share: RankShard, pad: bool = True) -> None:
        """With `pad`, a rank that has fewer batches than the others repeats one, so that all take as many steps."""
        super().__init__()
        batches = [list(batch) for batch in batched(images, batch_size, strict=False)]
        padding = -len(batches) % share.ranks if pad else 0
        self.batches = [batches[turn % len(batches)] for turn in range(share.rank, len(batches) + padding, share.ranks)]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[BatchIndices]:
        return (BatchIndices(batch, slice(0, len(batch))) for batch in self.batches)


def usual_workers(device: torch.device, ranks_on_node: int) -> int:
    """On a CPU, a worker would only take a core from the training."""
    spare_cores = (os.process_cpu_count() or 1) // ranks_on_node - 1
    return 0 if device.type == "cpu" else max(0, min(MOST_WORKERS, spare_cores))


def worker_start_method() -> str:
    """Never Python's default, the fork server: a job's SIGTERM ends the server, and a killed rank's workers live on."""
    asked_to_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not asked_to_spawn else "spawn"


def outlast_sigterm(_: int) -> None:
    """A scheduler sends SIGTERM to a whole job. A worker obeys only its rank's signal, since that must save first."""
    if sys.platform != "linux":
        return
    rank = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
