"""Rewards as metrics of finished runs, in `evaluate` and in reports."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from captionrl.captioner import pick_device
from captionrl.checkpoint import Checkpoint
from captionrl.errors import UserError
from captionrl.metrics import Scores
from datamodules.datamodule import CaptionDataModule
from datamodules.features.extraction import RankShard
from datamodules.prepared import PreparedData
from rewards.as_metrics import RewardMetrics, RewardTerm
from rewards.registry import check_reward, make_rewards


def reward_metrics(
    terms: Sequence[RewardTerm], data: PreparedData, configs: Iterable[Mapping[str, Any]]
) -> RewardMetrics:
    """A reward's network is the one that its settings name, or else the first that a run with these `configs` used."""
    used = [pair for config in configs for pair in config.get("inputs", {}).items()]

    def load_network(name: str, network: str) -> Any:
        _, use, settings = next(term for term in terms if term.name == name)
        path = settings.network or next((path for role, path in used if role.partition(".")[2] == use), None)
        if not path:
            raise UserError(f"{use} needs its network. Name the stage that trained it: metrics.{use}.network=FOLDER")
        model = Checkpoint.load(Path(path).expanduser())
        found = model.require(network, path)
        if model.vocabulary != data.corpus.vocabulary or (found.levels and not model.encoder.fits(data.spec)):
            raise UserError(f"{use}'s network, {path}, was trained with other words or features than this data has.")
        return found

    for _, use, _ in terms:
        check_reward(use, data.files)
    return RewardMetrics(make_rewards(terms, data.corpus, load_network), data.corpus)


def score_rewards(metrics: RewardMetrics, captions: Sequence[str], data: PreparedData, split: str) -> Scores:
    """In the batches of validation, since SN compares a caption with the other images of its batch."""
    datamodule, device = CaptionDataModule(data, metrics.rewards.levels), pick_device(None)
    datamodule.extract(device, RankShard(), [split])
    of_image = dict(zip(data.split(split), captions, strict=True))
    batches = [
        metrics([of_image[image] for image in batch.index.tolist()], batch.to(device))
        for batch in datamodule.in_order(split)
    ]
    per_image = {name: [value for batch in batches for value in batch[name]] for name in batches[0]}
    return Scores({name: fmean(values) for name, values in per_image.items()}, per_image)
