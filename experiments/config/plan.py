"""From a recipe and the user's keys to the stages that it needs, in running order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from captionrl.checkpoint import checkpoint_path
from captionrl.encoders import PATCHES
from captionrl.errors import UserError, unknown
from captionrl.runtime.plugins.parts import is_users
from datamodules.prepared import DataSettings
from datamodules.sources.scenes import SCENES
from experiments.config.keys import assign, keys_of, options_last, type_of, unknown_key
from experiments.config.plug_ins import check_plug_ins
from experiments.config.recipe import NAMES, SUFFIXES, Recipe
from experiments.config.schema import PARTS, SIZES, RlConfig, StageConfig, XeConfig
from experiments.config.study_keys import StudyKeys, switches_on
from rewards.registry import REWARDS

START_FROM = "start_from"  # the input that a stage goes on from; its rewards' networks are the inputs "rewards.NAME"
SHARED_KEYS = (*(setting.name for setting in fields(DataSettings)), "size", "seed", "runs_dir")


@dataclass(eq=False)
class Stage:
    name: str
    config: StageConfig
    inputs: dict[str, Stage | Path] = field(default_factory=dict)  # a Path is a checkpoint that the user named
    given: dict[str, Any] = field(default_factory=dict)  # the command's keys that reached it, which name its W&B run
    row: str | None = None  # the study and the row that it ends

    def lineage(self) -> list[Stage]:
        """The stages that train this one's captioner, ending with itself."""
        start = self.inputs.get(START_FROM)
        return [*start.lineage(), self] if isinstance(start, Stage) else [self]


def plan(recipe: str | Recipe, overrides: Mapping[str, Any], study: StudyKeys | None = None) -> list[Stage]:
    """Checks every key and every named part, so that no mistake waits for a later stage."""
    target, study = Recipe.find(recipe) if isinstance(recipe, str) else recipe, study or StudyKeys()
    given = study.merged() | dict(overrides)
    planner = _Planner(target, overrides, study, _inherited([target], given))
    # Now that the earlier recipes are known, what they say about the data holds too.
    if (inherited := _inherited(list(planner.stages), given)) != planner.inherited:
        planner = _Planner(target, overrides, study, inherited)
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
    def __init__(
        self, target: Recipe, overrides: Mapping[str, Any], study: StudyKeys, inherited: dict[str, Any]
    ) -> None:
        self.target, self.overrides, self.used = target, dict(overrides), set[str]()
        self.study, self.inherited = study, inherited
        self.stages: dict[Recipe, Stage] = {}
        self.add(target)

    def add(self, recipe: Recipe, waiting: tuple[Recipe, ...] = ()) -> Stage:
        if recipe in waiting:
            raise UserError(f"{recipe.name} needs itself as an input.")
        if recipe not in self.stages:
            self.given: dict[str, Any] = {}
            stage = Stage(recipe.name, self.configure(recipe), given=self.given)
            check_plug_ins(stage.config)
            for role, reference in _inputs(stage.config).items():
                if reference in NAMES or reference.lower().endswith(SUFFIXES):
                    stage.inputs[role] = self.add(Recipe.find(reference), (*waiting, recipe))
                elif "/" in reference or Path(reference).exists():
                    stage.inputs[role] = checkpoint_path(Path(reference).expanduser())
                else:
                    raise unknown(f"recipe or checkpoint for {role}:", reference, NAMES)
            self.check_decoder_keys(recipe, stage)
            self.stages[recipe] = stage
        return self.stages[recipe]

    def check_decoder_keys(self, recipe: Recipe, stage: Stage) -> None:
        """An XE stage that goes on keeps the earlier one's decoder, so a key that asks for another would be lost."""
        config, first = stage.config, stage.lineage()[0].config
        if not isinstance(config, XeConfig) or not config.start_from:
            return
        earlier = (
            asdict(first.decoder) | first.decoder.options
            if isinstance(first, XeConfig) and not first.start_from
            else {}
        )
        keys = [*recipe.user_keys(config.size), *self.overrides, *(self.study.last if recipe == self.target else ())]
        for key in keys:
            section, _, name = key.removeprefix(f"{recipe.name}.").partition(".")
            if section != "decoder":
                continue
            value = (asdict(config.decoder) | config.decoder.options).get(name or "use")
            names_a_checkpoints_class = not earlier and is_users(str(value))
            if value != earlier.get(name or "use") and not names_a_checkpoints_class:
                raise UserError(f"{recipe.name} goes on with the decoder of {config.start_from}. Leave out {key}.")

    def configure(self, recipe: Recipe) -> StageConfig:
        """Later keys win: the recipe's, those shared by all stages, a study's, the command's, and a study row's."""
        prefix = f"{recipe.name}."
        stage_keys = {
            key.removeprefix(prefix): value for key, value in self.overrides.items() if key.startswith(prefix)
        }
        row_keys = dict(self.study.last) if recipe == self.target else {}
        study_keys = {key: value for _, key, value in self.study.for_stage(recipe)}
        all_keys = self.inherited | study_keys | self.overrides | stage_keys | row_keys
        size = size_of(all_keys)
        config = recipe.config(size)
        config.size, config.encoder_weights = size, None  # `inherited` has the weights that go with the encoder
        if all_keys.get("data", SCENES) == SCENES and "encoder" not in all_keys:
            config.merge_with({"encoder": PATCHES, "image_size": None, "grid_size": None})
        for key, value in self.inherited.items():
            assign(config, key, value)
        self.assign_given_keys(config, recipe, stage_keys, row_keys)
        if self.study.layers:
            # Apply the study's keys now that the row's parts are on, and then the row's keys again so that they win.
            for written, key, value in self.study.for_stage(recipe):
                if self.applies(key, config, recipe) and not switches_on(key, config):
                    assign(config, key, value)
                    self.study.used.add(written)
            self.assign_given_keys(config, recipe, stage_keys, row_keys)
        steps = config.trainer.get("max_steps")
        if isinstance(steps, int) and steps >= 0 and "trainer.max_epochs" not in recipe.user_keys(size) | all_keys:
            config.trainer.max_epochs = -1  # as in Lightning, where steps alone set no limit on epochs
        resolved = OmegaConf.to_object(config)
        assert isinstance(resolved, StageConfig)
        return resolved

    def assign_given_keys(
        self, config: DictConfig, recipe: Recipe, stage_keys: dict[str, Any], row_keys: dict[str, Any]
    ) -> None:
        schema = OmegaConf.get_type(config)
        for key, value in options_last(schema, self.overrides.items()):
            if self.applies(key, config, recipe):
                assign(config, key, value)
                self.used.add(key)
                self.given[key] = value
        for key, value in options_last(schema, stage_keys.items()):
            if type_of(schema, key) is not None:
                assign(config, key, value)
                self.used.add(f"{recipe.name}.{key}")
                self.given[key] = value
        for key, value in options_last(schema, row_keys.items()):
            assign(config, key, value)

    def applies(self, key: str, config: DictConfig, recipe: Recipe) -> bool:
        """A key of a part that is off, such as `ren.gamma`, switches it on in the last stage only."""
        if type_of(OmegaConf.get_type(config), key) is None:
            return False
        section = key.partition(".")[0]
        last_only = key == START_FROM or (section in PARTS and config[section] is None)
        return recipe == self.target or not last_only


def _inherited(recipes: Sequence[Recipe], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What any recipe says about the data, the size and the seed holds for every stage. The user's last one wins."""

    def shared(keys_in: Callable[[Recipe, str | None], dict[str, Any]], size: str | None) -> dict[str, Any]:
        return {key: value for recipe in recipes for key, value in keys_in(recipe, size).items() if key in SHARED_KEYS}

    size = size_of(shared(Recipe.built_in_keys, None) | shared(Recipe.user_keys, None) | dict(overrides))
    given = shared(Recipe.user_keys, size) | dict(overrides)
    preferred = shared(Recipe.built_in_keys, size)
    if "encoder" in given or given.get("data", SCENES) == SCENES:  # then the built-in recipe's encoder is not used
        preferred = {key: value for key, value in preferred.items() if not key.startswith("encoder")}
    return preferred | shared(Recipe.user_keys, size)


def size_of(given: Mapping[str, Any]) -> str:
    size = str(given.get("size", "small" if given.get("data", SCENES) == SCENES else "paper"))
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    return size


def _inputs(config: StageConfig) -> dict[str, str]:
    if not isinstance(config, XeConfig | RlConfig):
        return {}
    inputs = {START_FROM: config.start_from} if config.start_from else {}
    of_training = config.reward_terms() if isinstance(config, RlConfig) else []
    for section, terms in (("rewards", of_training), ("metrics", config.measured_rewards())):
        for name, use, settings in terms:
            if use in REWARDS and (recipe := REWARDS[use].recipe):
                inputs[f"{section}.{name}"] = settings.network or recipe
    return inputs
