"""How many optimiser steps a stage will take, so that a row and its control can be given the same number."""

import math

from captionrl.errors import UserError
from datamodules.features.extraction import RankShard
from datamodules.loading import TrainingSampler
from datamodules.prepared import PreparedData
from experiments.config.schema import StageConfig

LIGHTNING_DEFAULT_EPOCHS = 1000


def steps_per_epoch(config: StageConfig, data: PreparedData) -> int:
    sampler = TrainingSampler(data.split("train"), config.batch_size, 0, RankShard(), at_least=config.min_epoch_batches)
    batches, limit = len(sampler), config.trainer.get("limit_train_batches")
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if not batches:
        raise UserError(f"trainer.limit_train_batches={limit} leaves no batch to train on.")
    return -(-batches // int(config.trainer.get("accumulate_grad_batches", 1)))


def count_steps(config: StageConfig, data: PreparedData) -> int:
    for key in ("max_time", "fast_dev_run"):
        if config.trainer.get(key):
            raise UserError(f"With trainer.{key}, a study cannot give its rows equal steps. Use trainer.max_steps.")
    epochs, steps = config.trainer.get("max_epochs"), config.trainer.get("max_steps", -1)
    if epochs is None:
        epochs = LIGHTNING_DEFAULT_EPOCHS if steps < 0 else -1
    limit = min(epochs * steps_per_epoch(config, data) if epochs >= 0 else math.inf, steps if steps >= 0 else math.inf)
    if limit == math.inf:
        raise UserError("Each stage of a study must end. Give trainer.max_epochs or trainer.max_steps a limit.")
    return int(limit)


def set_steps(config: StageConfig, data: PreparedData, steps: int) -> None:
    """Sets the stage's length, in epochs if that is exact, so that a recipe or `train` can share the stage."""
    if count_steps(config, data) != steps:
        epochs, rest = divmod(steps, steps_per_epoch(config, data))
        config.trainer.pop("max_steps", None)
        config.trainer |= {"max_epochs": -1, "max_steps": steps} if rest else {"max_epochs": epochs}
