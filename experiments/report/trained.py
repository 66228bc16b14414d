"""A finished stage, as its folder tells of it."""

import os
import tempfile
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from captionrl.checkpoint import Checkpoint
from captionrl.runtime.plugins.parts import is_users
from datamodules.annotations.entries import normal_name
from datamodules.prepared import DataSettings, PreparedData
from experiments.config.plan import START_FROM
from experiments.evaluation.predictions import read_predictions
from experiments.evaluation.split_scores import data_settings, evaluate
from experiments.training.folders import StageFolder


@dataclass
class DataPaths:
    """Where things are now, if not where they were in training."""

    data: str | None = None
    features: str | None = None
    cache_dir: str | None = None
    encoder_weights: str | None = None
    decoder: str | None = None  # file.py:Class; a run's own files are never allowed to name code to run

    def given(self) -> dict[str, str]:
        return {field.name: value for field in fields(DataPaths) if (value := getattr(self, field.name))}

    def hold_training_data(self) -> bool:
        """Captions of other data must not take the place of those in the run's folder."""
        return not (self.data or self.features)


class StudyDataPaths(DataPaths):
    def hold_training_data(self) -> bool:
        return True  # the stage was found by a key that covers its data's contents


class Trained:
    def __init__(self, folder: StageFolder, places: DataPaths) -> None:
        self.folder, self.places = folder, places
        self.config, self.origin = folder.config(), folder.origin() or {}
        self.seed, self.key = int(self.config["seed"]), str(self.origin.get("key"))
        self.method = self.origin.get("method", self.key)  # the same for stages that differ only in their seeds

    @property
    def name(self) -> str:
        return self.folder.path.absolute().name.removesuffix(f"-{self.key}")

    @cached_property
    def curves(self) -> list[dict[str, float]]:
        return self.folder.read_curves()

    @cached_property
    def inputs(self) -> dict[str, Trained | str]:
        """Those that lie beside it. Of the others, only the key or the checkpoint's digest is known."""
        runs_dir, keys = self.folder.path.resolve().parent, self.origin.get("inputs", {})
        folders = {role: StageFolder.find(runs_dir, "", key) for role, key in keys.items()}
        return {role: Trained(found, DataPaths()) if found.result() else keys[role] for role, found in folders.items()}

    def lineage(self) -> list[Trained]:
        start = self.inputs.get(START_FROM)
        return [*start.lineage(), self] if isinstance(start, Trained) else [self]

    def unknown_start(self) -> str | None:
        """The model that it began from, if that one's steps cannot be counted."""
        start = self.lineage()[0].inputs.get(START_FROM)
        return start if isinstance(start, str) else None

    def data_settings(self) -> DataSettings:
        return data_settings(self.config, self.places.given(), self.folder.path)

    def captions(self, split: str, data: PreparedData) -> list[str]:
        """One for each image. They are decoded only if the folder does not hold them for these very images."""
        ids = [normal_name(str(data.images[image].id)) for image in data.split(split)]
        saved, as_trained = self.folder.captions(split), self.places.hold_training_data()
        if self.folder.holds_captions_of(split, data.split_digest(split)):
            found = dict(read_predictions(saved))
            return [found[image] for image in ids]
        with tempfile.TemporaryDirectory() as scratch:
            path = saved if as_trained and os.access(self.folder.path, os.W_OK) else Path(scratch, saved.name)
            keys = self.places.given() | {"split": split, "output": str(path), "cache_dir": str(data.cache_dir)}
            if self.places.decoder and self._has_built_in_decoder():  # it is meant for other rows
                del keys["decoder"]
            evaluate(self.folder.path, keys)
            found = dict(read_predictions(path))
        return [found[image] for image in ids]

    def _has_built_in_decoder(self) -> bool:
        return not is_users(Checkpoint.load(self.folder.path, self.places.decoder).networks["decoder"].settings.use)
