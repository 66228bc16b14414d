"""Each row's stages, with every key checked."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

from captionrl.errors import UserError
from captionrl.runtime.files import value_digest
from experiments.ablation.study import ROW_SETTINGS, SETTINGS, Study
from experiments.ablation.sweeps import Row
from experiments.config.keys import keys_of, type_of, unknown_key
from experiments.config.plan import SHARED_KEYS, Stage, plan, size_of
from experiments.config.recipe import NAMES
from experiments.config.schema import MODULES, CaptionerConfig
from experiments.config.study_keys import StudyKeys
from experiments.training.launch import make_trainer


def plan_rows(study: Study) -> dict[str, list[Stage]]:
    used = set[str]()
    planned = {name: _plan_row(row, study, used) for name, row in study.rows.items()}
    _refuse_unused_keys(study, used, [stage for stages in planned.values() for stage in stages])
    return planned


def _plan_row(row: Row, study: Study, used: set[str]) -> list[Stage]:
    """The row's stages. Its keys apply to the last one.

    Data keys, and keys that the last stage does not have, apply to every stage that has them.
    """
    try:
        schema = row.recipe.schema()
        if not issubclass(schema, CaptionerConfig):
            raise UserError(f"{row.recipe.name} trains no captioner.")
        last_stage_keys = {
            key: value for key, value in row.keys.items() if type_of(schema, key) and key not in SHARED_KEYS
        }
        if row.keys.get("start_from"):  # the decoder is made by an earlier stage
            last_stage_keys = {
                key: value for key, value in last_stage_keys.items() if key.partition(".")[0] != "decoder"
            }
        remaining_keys = {key: value for key, value in row.keys.items() if key not in last_stage_keys}
        for key in remaining_keys:
            if "." not in key and not any(type_of(module_schema, key) for module_schema in MODULES.values()):
                raise unknown_key(key, [*ROW_SETTINGS, *keys_of(schema, key)])
        variant = (re.sub("[^A-Za-z0-9]+", "-", row.name)[:40].strip("-") or "row") if last_stage_keys else ""
        keys = StudyKeys(last_stage_keys, study.layers, used)
        stages = plan(replace(row.recipe, variant=variant), remaining_keys, keys)
        if (size := stages[-1].config.size) != size_of(keys.merged() | remaining_keys):
            raise UserError(f"its recipe sets size={size}, and the study's other keys do not. Give the study a size.")
        return stages
    except UserError as error:
        raise UserError(f"In the row '{row.name}': {error}") from error


def _refuse_unused_keys(study: Study, used: set[str], stages: Sequence[Stage]) -> None:
    for key in (key for layer in study.layers for key in layer if key not in used):
        name, _, rest = key.partition(".")
        prefix, asked = (f"{name}.", rest) if name in NAMES else ("", key)
        schemas = {type(stage.config) for stage in stages}
        if any(type_of(schema, asked) for schema in schemas):
            raise UserError(f"No row has the stage, part or reward that '{key}' sets. Only a row's own key adds one.")
        if rest and any(type_of(schema, rest) for schema in schemas):
            names = ", ".join(sorted({stage.name for stage in stages} & set(NAMES)))
            raise UserError(f"'{key}' must start with the name of a recipe that the rows use: {names}.")
        known = sorted({prefix + known for schema in schemas for known in keys_of(schema, asked)})
        raise unknown_key(key, [*SETTINGS, "rows", "jobs", *known])


def check_trainers(stages: Sequence[Stage]) -> None:
    for trainer in {value_digest(stage.config.trainer): stage.config.trainer for stage in stages}.values():
        if trainer.get("devices", 1) != 1 or trainer.get("num_nodes", 1) != 1:
            raise UserError(
                "A study gives each stage one device, so it takes no trainer.devices or trainer.num_nodes. "
                "jobs=N trains N stages at once, and CUDA_VISIBLE_DEVICES picks the GPUs."
            )
        with warnings.catch_warnings(action="ignore"):  # they would be about the CPU, which stands in for the device
            make_trainer(trainer | {"accelerator": "cpu"})
