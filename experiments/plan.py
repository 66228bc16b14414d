"""From a recipe and the user's keys to the stages that it needs, in running order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from captionrl.checkpoint import checkpoint_path
from captionrl.encoders import PATCHES
from captionrl.errors import UserError, unknown
from captionrl.networks.decoders import find_decoder
from datamodules.prepared import DataSettings
from datamodules.scenes import SCENES
from experiments.keys import assign, keys_of, type_of, unknown_key
from experiments.recipe import NAMES, SUFFIXES, Recipe
from experiments.schema import SIZES, RlConfig, StageConfig, XeConfig
from lightning_modules.baselines import find_baseline
from rewards.registry import find_reward

POLICY = "start_from"  # an RL stage's other inputs are its rewards' networks, as "rewards.NAME"


@dataclass(eq=False)
class Stage:
    name: str
    config: StageConfig
    inputs: dict[str, "Stage | Path"] = field(default_factory=dict)  # a Path is a checkpoint that the user named


def plan(recipe: str, overrides: Mapping[str, Any]) -> list[Stage]:
    """Checks every key and every named part, so that no mistake waits for a later stage."""
    planner = _Planner(Recipe.find(recipe), overrides)
    planner.add(planner.target)
    stages = list(planner.stages.values())
    for key in overrides:
        if key not in planner.used:
            prefix = next((f"{stage.name}." for stage in stages if key.startswith(f"{stage.name}.")), "")
            asked = key.removeprefix(prefix)
            if not prefix and key.partition(".")[0] in NAMES:
                raise UserError(f"{key}: this recipe's stages are {', '.join(stage.name for stage in stages)}.")
            meant = [stage for stage in stages if f"{stage.name}.".startswith(prefix)]
            raise unknown_key(key, (prefix + known for stage in meant for known in keys_of(type(stage.config), asked)))
    return stages


class _Planner:
    def __init__(self, target: Recipe, overrides: Mapping[str, Any]) -> None:
        self.target, self.used = target, set[str]()
        # What the last recipe says about the data, the size and the seed holds for the stages before it, too.
        shared = (*(setting.name for setting in fields(DataSettings)), "size", "seed", "runs_dir")
        inherited = {key: value for key in shared if (value := target.own_value(key)) is not None}
        self.overrides, self.inherited = dict(overrides), inherited
        self.stages: dict[Recipe, Stage] = {}

    def add(self, recipe: Recipe, waiting: tuple[Recipe, ...] = ()) -> Stage:
        if recipe in waiting:
            raise UserError(f"{recipe.name} needs itself as an input.")
        if recipe not in self.stages:
            stage = Stage(recipe.name, self.configure(recipe))
            for role, reference in _inputs(stage.config).items():
                if reference in NAMES or reference.endswith(SUFFIXES):
                    stage.inputs[role] = self.add(Recipe.find(reference), (*waiting, recipe))
                elif "/" in reference or Path(reference).exists():
                    stage.inputs[role] = checkpoint_path(Path(reference).expanduser())
                else:
                    raise unknown(f"recipe or checkpoint for {role}:", reference, NAMES)
            self.stages[recipe] = stage
        return self.stages[recipe]

    def configure(self, recipe: Recipe) -> StageConfig:
        prefix = f"{recipe.name}."
        own = {key.removeprefix(prefix): value for key, value in self.overrides.items() if key.startswith(prefix)}
        given = self.inherited | self.overrides | own
        on_scenes = given.get("data", SCENES) == SCENES
        size = str(given.get("size", "small" if on_scenes else "paper"))
        if size not in SIZES:
            raise unknown("size", size, SIZES)

        config = recipe.config(size)
        config.size = size
        if on_scenes and "encoder" not in given:
            config.merge_with({"encoder": PATCHES, "image_size": None, "grid_size": None})
        if "trainer.max_steps" in given and "trainer.max_epochs" not in given:
            config.trainer.max_epochs = -1  # as in Lightning, where steps alone set no limit on epochs
        for key, value in self.inherited.items():
            assign(config, key, value)
        for key, value in self.overrides.items():
            if self.applies(key, config, recipe):
                assign(config, key, value)
                self.used.add(key)
        for key, value in own.items():
            if type_of(OmegaConf.get_type(config), key) is not None:
                assign(config, key, value)
                self.used.add(prefix + key)
        resolved = OmegaConf.to_object(config)
        assert isinstance(resolved, StageConfig)
        return resolved

    def applies(self, key: str, config: DictConfig, recipe: Recipe) -> bool:
        """A key of a part that is off, such as `ren.gamma`, switches it on in the last stage only."""
        if type_of(OmegaConf.get_type(config), key) is None:
            return False
        section = key.partition(".")[0]
        last_only = key == POLICY or (section in ("ren", "sentence_policy") and config[section] is None)
        return recipe == self.target or not last_only


def _inputs(config: StageConfig) -> dict[str, str]:
    if isinstance(config, XeConfig):
        find_decoder(config.decoder.use)
    if not isinstance(config, RlConfig):
        return {}
    find_baseline(config.baseline)
    inputs = {POLICY: config.start_from}
    for name, use, settings in config.reward_terms():
        if recipe := find_reward(use).recipe:
            inputs[f"rewards.{name}"] = settings.network or recipe
    return inputs
