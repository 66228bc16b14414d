"""The one LightningDataModule."""

from collections.abc import Iterable, Sequence

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from captionrl.errors import UserError
from captionrl.networks.base import Shapes
from captionrl.runtime.progress import notice
from captionrl.runtime.ranks import gather_objects
from datamodules.batch import Batch
from datamodules.features.extraction import RankShard, extract
from datamodules.loading import (
    START,
    BatchIndices,
    BatchReader,
    ResumePosition,
    TrainingSampler,
    ordered_draws,
    outlast_sigterm,
    worker_start_method,
)
from datamodules.prepared import PreparedData

EVALUATION_BATCH_SIZE = 64  # fixed, so that scores do not depend on a recipe's batch size
MAX_UNREADABLE_SHARE = 0.1


class CaptionDataModule(pl.LightningDataModule):
    """Call `extract` on every rank first: networks need `shapes` before a Trainer exists."""

    def __init__(
        self,
        data: PreparedData,
        levels: Sequence[str],
        batch_size: int = 64,
        seed: int = 0,
        workers: int = 0,
        held_out: str = "val",
        min_epoch_batches: int = 1,
    ) -> None:
        super().__init__()
        self.data, self.levels, self.held_out = data, sorted(set(levels)), held_out
        self.batch_size, self.seed, self.workers = batch_size, seed, workers
        self.min_epoch_batches = min_epoch_batches
        self.share, self.start = RankShard(), START
        self.splits: dict[str, Sequence[int]] = {}

    def extract(self, fabric: Fabric, splits: Iterable[str], more_levels: Sequence[str] = ()) -> None:
        """Fill the store with what these splits lack. The ranks share the work."""
        data, self.share = self.data, RankShard(fabric.global_rank, fabric.world_size)
        self.splits = {split: data.split(split) for split in splits}
        wanted = {data.digests[i]: data.images[i] for images in self.splits.values() for i in images}
        stored = sorted({*self.levels, *more_levels})
        failed = extract(data.store, data.encoder, wanted, stored, fabric.device, self.share) if stored else {}
        self._leave_out({digest: why for part in gather_objects(failed) for digest, why in part.items()})
        if stored and self.share.ranks > 1:  # a node with a cache of its own still lacks the other nodes' shares
            readable = {data.digests[i]: data.images[i] for images in self.splits.values() for i in images}
            extract(data.store, data.encoder, readable, stored, fabric.device, RankShard())
        usable = {i: data.digests[i] for images in self.splits.values() for i in images}
        levels = {level: data.store.reader(level, usable) for level in self.levels}
        self.reader = BatchReader(data.images, data.corpus, levels, data.files)

    def _leave_out(self, unreadable: dict[str, str]) -> None:
        """A few damaged training images are left out. Any other would change a score, and stops the run."""
        if not unreadable:
            return
        listed = "".join(f"\n  {reason}" for reason in sorted(unreadable.values()))
        for split, images in self.splits.items():
            kept = [i for i in images if self.data.digests[i] not in unreadable]
            allowed = max(1, MAX_UNREADABLE_SHARE * len(images)) if split == "train" else 0
            if len(images) - len(kept) > allowed or not kept:
                raise UserError(
                    f"Cannot read these images, which the {split} split needs some of:{listed}\n"
                    "Replace them, or take them out of the annotations. The other images' features are kept."
                )
            self.splits[split] = kept
        if self.share.rank == 0:
            notice(f"Left out training images that cannot be read:{listed}")

    @property
    def shapes(self) -> Shapes:
        return Shapes(len(self.data.corpus.vocabulary), {level: self.data.store.width(level) for level in self.levels})

    def train_dataloader(self) -> DataLoader[Batch]:
        images, at_least = self.splits["train"], self.min_epoch_batches
        return self._loader(TrainingSampler(images, self.batch_size, self.seed, self.share, self.start, at_least))

    def state_dict(self) -> dict[str, int]:
        assert self.trainer is not None
        batches_done = self.trainer.fit_loop.epoch_loop.batch_progress.current.completed
        return ResumePosition(self.trainer.current_epoch, batches_done)._asdict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.start = ResumePosition(**state_dict)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.in_order(self.held_out)

    def in_order(self, split: str) -> DataLoader[Batch]:
        return self._loader(ordered_draws(self.splits[split], EVALUATION_BATCH_SIZE, self.share))

    def _loader(self, draws: Iterable[BatchIndices]) -> DataLoader[Batch]:
        return DataLoader(
            self.reader,
            sampler=draws,
            batch_size=None,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context=worker_start_method() if self.workers else None,
            worker_init_fn=outlast_sigterm,
            generator=torch.Generator(),  # its own, or starting a loader would move the training's random numbers
        )
