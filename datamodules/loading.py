"""Which images make up each batch, and reading them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from captionrl.errors import UserError
from datamodules.batch import Batch
from datamodules.corpus import Corpus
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


class BatchReader(Dataset[Batch]):
    def __init__(
        self,
        images: Sequence[ImageRecord],
        corpus: Corpus,
        levels: Mapping[str, LevelReader],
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


class TrainingSampler(Sampler[BatchIndices]):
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
        self.images, self.batch_size, self.seed = images, min(batch_size, len(images)), seed
        self.per_pass = len(images) // self.batch_size
        self.passes = -(-at_least // self.per_pass)  # a recipe's few epochs would leave a small data set untrained
        self.start, self.epoch = start, start.epoch  # workers read ahead before Lightning sets the epoch
        if self.batch_size < share.ranks:
            raise UserError(f"A batch of {self.batch_size} images cannot be shared by {share.ranks} ranks.")
        self.share = slice(*(self.batch_size * rank // share.ranks for rank in (share.rank, share.rank + 1)))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.passes * self.per_pass

    def __iter__(self) -> Iterator[BatchIndices]:
        rng, used = np.random.default_rng([self.seed, self.epoch]), self.per_pass * self.batch_size
        order = np.stack([rng.permutation(self.images)[:used] for _ in range(self.passes)])
        done = self.start.batch if self.epoch == self.start.epoch else 0
        for batch in order.reshape(len(self), -1)[done:]:
            yield BatchIndices(batch.tolist(), self.share)


def ordered_draws(images: Sequence[int], batch_size: int, share: RankShard) -> list[BatchIndices]:
    """The batches of one process, dealt out to the ranks. Ranks that run short repeat one, to stay in step."""
    batches = [list(images[i : i + batch_size]) for i in range(0, len(images), batch_size)]
    turns = range(share.rank, len(batches) + -len(batches) % share.ranks, share.ranks)
    return [BatchIndices(batch, slice(0, len(batch))) for batch in (batches[turn % len(batches)] for turn in turns)]


def worker_start_method() -> str:
    """Never Python's default, the fork server: a job's SIGTERM ends the server, and a killed rank's workers live on."""
    asked_to_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not asked_to_spawn else "spawn"


def outlast_sigterm(_: int) -> None:
    """Schedulers signal every process of a job. A loader worker obeys only its rank, which has yet to save."""
    if sys.platform != "linux":
        return
    rank = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
