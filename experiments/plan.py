"""From a recipe and the user's keys to the stages that it needs, in running order."""

from collections.abc import Mapping, Sequence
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
SHARED_KEYS = (*(setting.name for setting in fields(DataSettings)), "size", "seed", "runs_dir")


@dataclass(eq=False)
class Stage:
    name: str
    config: StageConfig
    inputs: dict[str, "Stage | Path"] = field(default_factory=dict)  # a Path is a checkpoint that the user named


def plan(recipe: str, overrides: Mapping[str, Any]) -> list[Stage]:
    """Checks every key and every named part, so that no mistake waits for a later stage."""
    target = Recipe.find(recipe)
    planner = _Planner(target, overrides, _inherited([target], overrides))
    # Now that the earlier recipes are known, what they say about the data holds too.
    if (inherited := _inherited(list(planner.stages), overrides)) != planner.inherited:
        planner = _Planner(target, overrides, inherited)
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
    def __init__(self, target: Recipe, overrides: Mapping[str, Any], inherited: dict[str, Any]) -> None:
        self.target, self.overrides, self.used = target, dict(overrides), set[str]()
        self.inherited = inherited
        self.stages: dict[Recipe, Stage] = {}
        self.add(target)

    def add(self, recipe: Recipe, waiting: tuple[Recipe, ...] = ()) -> Stage:
        if recipe in waiting:
            raise UserError(f"{recipe.name} needs itself as an input.")
        if recipe not in self.stages:
            stage = Stage(recipe.name, self.configure(recipe))
            for role, reference in _inputs(stage.config).items():
                if reference in NAMES or reference.lower().endswith(SUFFIXES):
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
        size = _size(given)
        config = recipe.config(size)
        config.size = size
        if given.get("data", SCENES) == SCENES and "encoder" not in given:
            config.merge_with({"encoder": PATCHES, "image_size": None, "grid_size": None})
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
        steps = config.trainer.get("max_steps")
        if isinstance(steps, int) and steps >= 0 and "trainer.max_epochs" not in recipe.written(size) | given:
            config.trainer.max_epochs = -1  # as in Lightning, where steps alone set no limit on epochs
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


def _inherited(recipes: Sequence[Recipe], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return _shared(recipes, _size(_shared(recipes, None) | dict(overrides)))


def _shared(recipes: Sequence[Recipe], size: str | None) -> dict[str, Any]:
    """What the user's recipes say about the data, the size and the seed holds for every stage. The last one wins."""
    return {key: value for recipe in recipes for key, value in recipe.written(size).items() if key in SHARED_KEYS}


def _size(given: Mapping[str, Any]) -> str:
    size = str(given.get("size", "small" if given.get("data", SCENES) == SCENES else "paper"))
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    return size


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
