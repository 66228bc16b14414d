"""One small study, trained once by the installed command. Its names and references try to be markup."""

import json
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from datamodules.sources.scenes import draw_scene
from tests.cluster.harness import BIN, PATIENCE

SCRIPT = "<script>window.hacked = 1</script>"
TITLE = f"A & B {SCRIPT}"
ROW = r'=1+1 | <img src=missing.png onerror="window.hacked=1"> *a* _b_ [c](d) \input{e} 5% $f$'
REFERENCE = f"</li>{SCRIPT} {'w' * 150}"
FILE_PREFIX = "'\"><b>{{7}}"
REWARDS = """
import os, pathlib, signal

def fragile(rollout):
    if pathlib.Path("kill").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return [0.0] * len(rollout.captions)

def broken(rollout):
    raise ValueError("no good")
"""
STUDY = {
    "title": TITLE,
    "source": "A paper",
    "seeds": [0, 1],
    "size": "tiny",
    "data": "data",
    "cache_dir": "cache",
    "trainer": {"accelerator": "cpu"},
    "pretrain-xe": {"decoder": "haf", "trainer.max_epochs": 12, "trainer.check_val_every_n_epoch": 6},
    "rl-scst": {"optimiser.lr": 0.02, "trainer.max_steps": 3},
    "rows": {
        "xe-longer": {"recipe": "pretrain-xe", "start_from": "pretrain-xe", "steps_of": ROW, "published": 1.0},
        # Without validation it keeps its last model, and so differs from its control.
        ROW: {"recipe": "rl-scst", "ren.gamma": 1, "control": "xe-longer", "published": 1.25}
        | {"trainer.limit_val_batches": 0},
        "broken": {"recipe": "rl-scst", "rewards.mine.use": "rewards.py:broken", "control": "xe-longer"},
        "killed": {"recipe": "rl-scst", "rewards.mine.use": "rewards.py:fragile", "control": "xe-longer"},
    },
}


@dataclass
class Ablated:
    project: Path
    status: int
    results: dict
    errors: str
    folder: Path

    def stage(self, row, seed=0):
        (runs,) = (each["runs"] for each in self.results["rows"] if each["name"] == row)
        return Path(runs[seed]["dir"])


def write_data(folder):
    folder.mkdir()
    lines = []
    for number in range(30):
        image, captions = draw_scene(random.Random(number))
        name, split = f"{FILE_PREFIX}{number}.png", "train" if number < 16 else "val" if number < 20 else "test"
        image.save(folder / name)
        lines.append(
            json.dumps({"file_name": name, "caption": captions + [REFERENCE] * (split == "test"), "split": split})
        )
    (folder / "metadata.jsonl").write_text("\n".join(lines))


@pytest.fixture(scope="session")
def ablated(tmp_path_factory):
    """In a folder whose own rewards.py and experiments/ have the names of our packages."""
    project = tmp_path_factory.mktemp("project")
    write_data(project / "data")
    (project / "experiments").mkdir()
    (project / "experiments" / "__init__.py").write_text("raise SystemExit('imported the wrong experiments')")
    (project / "rewards.py").write_text(REWARDS)
    (project / "kill").touch()
    (project / "study.yaml").write_text(yaml.safe_dump(STUDY, sort_keys=False))
    command = [BIN / "captionrl", "ablate", "study.yaml", "jobs=2", "--json"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.stdout, ended.stderr
    (folder,) = project.glob("runs/studies/*")
    return Ablated(project, ended.returncode, json.loads(ended.stdout), ended.stderr, folder)
