"""What `captionrl train` would do, for `--plan`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.config.plan import Stage
from experiments.training.disk_space import Extraction, extractions
from experiments.training.folders import StageFolder
from experiments.training.runner import DataSets, current_key, keys_of_inputs


def preview(stages: Sequence[Stage]) -> dict[str, Any]:
    data_of, keys, rows = DataSets().of, dict[Stage, str](), []
    for stage in stages:
        keys[stage] = current_key(stage, data_of(stage), keys_of_inputs(stage, keys.__getitem__))
        folder = StageFolder.find(Path(stage.config.runs_dir).expanduser(), stage.name, keys[stage])
        rows.append({"name": stage.name, "dir": str(folder.path.absolute()), "trained": folder.result() is not None})
    features = [] if all(row["trained"] for row in rows) else extractions(stages, data_of)
    return {"stages": rows, "features": [each._asdict() for each in features]}


def describe_preview(planned: dict[str, Any]) -> str:
    stages = (f"{row['name']}: {'reuse' if row['trained'] else 'train in'} {row['dir']}" for row in planned["stages"])
    return "\n".join([*stages, *(str(Extraction(**each)) for each in planned["features"])])
