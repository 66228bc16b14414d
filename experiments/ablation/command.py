"""A study's plan: what will be trained, and where."""

from collections.abc import Mapping, Sequence
from typing import Any

from experiments.ablation.design import Design
from experiments.ablation.record import RECORD_FILE, StudyRecord
from experiments.ablation.slots import Slot, describe_slots, find_slots
from experiments.ablation.study import read_study
from experiments.tables import table
from experiments.training.disk_space import Extraction, extractions


def prepare_study(reference: str, overrides: Mapping[str, Any]) -> tuple[Design, list[Slot]]:
    keys = dict(overrides)
    jobs = keys.pop("jobs", None)
    design = Design(read_study(reference, keys))
    if design.study.precision.resolution and (design.folder / RECORD_FILE).exists():
        for run in StudyRecord.load(design.folder).rows[0].runs:  # with the seeds that it has added so far
            design.add_seed(run.seed)
    cpu_only = all(task.stage.config.trainer.get("accelerator") == "cpu" for task in design.tasks.values())
    return design, find_slots(None if jobs is None else str(jobs), cpu_only)


def features_left(design: Design) -> list[Extraction]:
    return extractions((task.stage for task in design.tasks.values() if not task.is_done()), design.data_sets.of)


def describe_plan(design: Design, slots: list[Slot], features: Sequence[Extraction] = ()) -> str:
    study, tasks = design.study, design.tasks.values()
    rows: list[list[object]] = [["row", "stages", "control", "steps"]]
    for name, runs in design.runs.items():
        stages = " > ".join(stage.name for stage in runs[study.seeds[0]].stage.lineage())
        rows.append([name, stages, ", ".join(design.controls(name)), f"{design.steps[name]:,}"])
    left = [task for task in tasks if not task.is_trained()]
    work = (
        f"Seeds: {', '.join(map(str, design.seeds))}. Scored on the {study.split} split.\n"
        f"Stages left to train: {len(left)} of {len(tasks)}, with {sum(task.steps for task in left):,} steps, "
        f"{describe_slots(slots)}."
    )
    return "\n".join([study.title, "", table(rows, left=range(3)), "", work, *map(str, features), *design.cautions()])


def plan_as_json(design: Design, features: Sequence[Extraction]) -> dict[str, Any]:
    rows = [{"name": name, "controls": design.controls(name), "steps": design.steps[name]} for name in design.runs]
    stages = [
        {"name": task.stage.name, "seed": task.stage.config.seed, "steps": task.steps, "trained": task.is_trained()}
        for task in design.tasks.values()
    ]
    return {
        "rows": rows,
        "stages": stages,
        "features": [each._asdict() for each in features],
        "notes": list(design.cautions()),
    }
