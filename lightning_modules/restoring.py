"""A module's networks and settings out of a checkpoint, which is never allowed to run a file that it names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from captionrl.checkpoint import Checkpoint, checkpoint_path, read_checkpoint
from captionrl.errors import UserError, unknown
from captionrl.metrics.scores import split_metrics
from captionrl.runtime.plugins.parts import as_use, is_available, withheld

SINGLE_PARTS = ("baseline", "credit", "objective")


def load_stage(run: Path, parts: Mapping[str, Any]) -> tuple[Checkpoint, dict[str, Tensor]]:
    """The model with the user's `parts` in its settings, and the module's weights if a Trainer saved them."""
    given = {key.removesuffix(".use"): as_use(part) for key, part in parts.items()}
    model = Checkpoint.load(run, given.pop("decoder", None), "parts: decoder")
    config = model.config
    if "inputs" not in config:
        raise UserError(f"{run} is from release 0.1. Load it with Captioner.load, or go on from it with start_from.")
    for key in SINGLE_PARTS:
        if key in config:
            config[key] = given.pop(key, withheld(config[key]))
    for name, reward in config.get("rewards", {}).items():
        if reward:
            reward["use"] = given.pop(f"rewards.{name}", withheld(reward["use"] or name))
    if "metrics" in config:  # validation can do without the user's own
        usable = filter(is_available, map(withheld, split_metrics(config["metrics"])))
        config["metrics"] = given.pop("metrics", ",".join(usable))
    if "monitor" in config:  # it may name a file too
        config["monitor"] = None
    for key in given:
        rewards = (f"rewards.{name}.use" for name in config.get("rewards", {}))
        raise unknown("part", key, ["decoder", "metrics", *SINGLE_PARTS, *rewards])
    return model, read_checkpoint(checkpoint_path(run)).get("state_dict", {})
