"""`captionrl agreement`: trains the reward networks that are missing, and compares each reward with people."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datamodules.annotations.grades import read_grades
from experiments.config.plan import START_FROM, Stage, plan
from experiments.training.runner import Runner
from rewards.agreement import reward_agreement


def measure_agreement(overrides: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    *_, last = plan("_agreement", {"data": "flickr8k", "size": "small", **overrides})
    del last.inputs[START_FROM]  # no captioner is needed
    runner = Runner([*dict.fromkeys(stage for stage in last.inputs.values() if isinstance(stage, Stage)), last])
    data = runner.data_for(last)
    source = Path(data.source) if Path(data.source).is_absolute() else data.images[0].path.parents[1]
    pairs = read_grades(source if source.is_dir() else source.parent, data.images)
    for stage in runner.stages[:-1]:
        runner.run_stage(stage)
    builder = runner.builder(last)
    rewards = builder.rewards()
    return reward_agreement(rewards, pairs, builder.datamodule(rewards.levels).reader)
