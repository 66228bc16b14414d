"""The one LightningDataModule."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from captionrl.errors import UserError
from captionrl.networks.base import Shapes
from captionrl.runtime.progress import notice
from captionrl.runtime.ranks import gather_objects
from datamodules.batch import Batch
from datamodules.features.device_level import DeviceLevel, fits_on
from datamodules.features.extraction import RankShard, extract
from datamodules.loading import (
    START,
    BatchIndices,
    BatchReader,
    OrderedSampler,
    ResumePosition,
    TrainingSampler,
    outlast_sigterm,
    usual_workers,
    worker_start_method,
)
from datamodules.prepared import PreparedData
from datamodules.records import SPLITS

EVALUATION_BATCH_SIZE = 64  # fixed, so that scores do not depend on a recipe's batch size
MAX_UNREADABLE_SHARE = 0.1


class CaptionDataModule(pl.LightningDataModule):
    """A Trainer extracts the features when it starts. To know `shapes` before that, call `extract` on every rank."""

    def __init__(
        self,
        data: PreparedData,
        levels: Sequence[str],
        batch_size: int = 64,
        seed: int = 0,
        workers: int | None = None,
        held_out: str = "val",
        min_epoch_batches: int = 1,
    ) -> None:
        super().__init__()
        self.data, self.levels, self.held_out = data, sorted(set(levels)), held_out
        self.batch_size, self.seed, self.workers = batch_size, seed, workers
        self.min_epoch_batches = min_epoch_batches
        self.share, self.start = RankShard(), START
        self.splits: dict[str, Sequence[int]] = {}

    def prepare_data(self) -> None:
        if not self.splits:
            self._fill_store(self._splits_in_data(), self.levels, self._trainer.strategy.root_device, RankShard())

    def setup(self, stage: str) -> None:
        self.share = RankShard(self._trainer.global_rank, self._trainer.world_size)
        if not self.splits:
            self.extract(self._trainer.strategy.root_device, self.share, self._splits_in_data())

    def teardown(self, stage: str) -> None:
        self.start = START

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _splits_in_data(self) -> dict[str, Sequence[int]]:
        return {split: images for split in SPLITS if (images := self.data.split(split))}

    def extract(
        self, device: torch.device, share: RankShard, splits: Iterable[str], more_levels: Sequence[str] = ()
    ) -> None:
        """Fill the store with what these splits lack, and open it. The ranks share the work."""
        data, levels, self.share = self.data, [*self.levels, *more_levels], share
        self.splits = {split: data.split(split) for split in splits}
        failed = self._fill_store(self.splits, levels, device, share)
        self._leave_out({digest: reason for of_rank in gather_objects(failed) for digest, reason in of_rank.items()})
        if share.ranks > 1:  # a node with a cache of its own still lacks the other nodes' shares
            self._fill_store(self.splits, levels, device, RankShard())
        usable = {i: data.digests[i] for images in self.splits.values() for i in images}
        readers = {level: data.store.reader(level, usable) for level in self.levels}
        self.reader = BatchReader(data.images, data.corpus, readers, data.files)

    def _fill_store(
        self, splits: Mapping[str, Sequence[int]], levels: Sequence[str], device: torch.device, share: RankShard
    ) -> dict[str, str]:
        """Returns the reason for each image that cannot be read, by its digest."""
        data = self.data
        wanted = {data.digests[i]: data.images[i] for images in splits.values() for i in images}
        return extract(data.store, data.encoder, wanted, sorted(set(levels)), device, share) if levels else {}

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
        sampler = TrainingSampler(images, self.batch_size, self.seed, self.share, self.start, at_least)
        if self.workers or not fits_on(self._device, self.reader.levels, images):
            workers = usual_workers(self._device, self.trainer.num_devices if self.trainer else 1)
            return self._loader(sampler, workers)
        levels = {name: DeviceLevel(reader, images, self._device) for name, reader in self.reader.levels.items()}
        return self._loader(sampler, on_device=BatchReader(self.data.images, self.data.corpus, levels, self.data.files))

    def state_dict(self) -> dict[str, int]:
        progress: Any = self._trainer.fit_loop.epoch_loop.batch_progress
        epoch, done = self._trainer.current_epoch, progress.current.processed
        epoch_is_over = done >= self._trainer.num_training_batches
        return (ResumePosition(epoch + 1, 0) if epoch_is_over else ResumePosition(epoch, done))._asdict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.start = ResumePosition(**state_dict)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.in_order(self.held_out)

    def test_dataloader(self) -> DataLoader[Batch]:
        return self.in_order("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._loader(OrderedSampler(self.splits["test"], EVALUATION_BATCH_SIZE, self.share, pad=False))

    def in_order(self, split: str) -> DataLoader[Batch]:
        return self._loader(OrderedSampler(self.splits[split], EVALUATION_BATCH_SIZE, self.share))

    def _loader(
        self, sampler: Iterable[BatchIndices], usual_workers: int = 0, on_device: BatchReader[DeviceLevel] | None = None
    ) -> DataLoader[Batch]:
        workers = usual_workers if self.workers is None else self.workers
        return DataLoader(
            on_device or self.reader,
            sampler=sampler,
            batch_size=None,
            num_workers=workers,
            pin_memory=self._device.type == "cuda" and not on_device,
            persistent_workers=workers > 0,
            multiprocessing_context=worker_start_method() if workers else None,
            worker_init_fn=outlast_sigterm,
            generator=torch.Generator(),  # its own, or starting a loader would move the training's random numbers
        )
