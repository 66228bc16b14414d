"""Writes an example of today's formats: .venv/bin/python tests/stored/write_example.py NAME

The examples that are already here stand for users' files, so they are never written again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from captionrl import Captioner
from captionrl.runtime.files import file_digest
from experiments import export

# Relative folders keep this machine's paths out of the files. MLPR with REN stores the most kinds of network.
KEYS = "size=tiny runs_dir=runs cache_dir=cache scene_count=32 grid_size=2 decoder.width=16 ren.gamma=15"
KEYS += " pretrain-xe.trainer.max_epochs=20 trainer.accelerator=cpu"


def write_example(target: Path) -> None:
    target.mkdir()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        command = [Path(sys.executable).with_name("captionrl"), "train", "rl-mlpr", *KEYS.split()]
        subprocess.run(command, cwd=work, env=os.environ | {"WANDB_MODE": "disabled"}, check=True)
        shutil.copytree(next(work.glob("runs/rl-mlpr-*")), target / "run")
        shutil.copytree(next(work.glob("cache/features/*")), target / "features", ignore=shutil.ignore_patterns("lock"))
        shutil.copy(next(work.glob("cache/scenes/*/images/00001.png")), target / "image.png")  # the validation split
    export(target / "run", target.with_name(f"export-{target.name}"))
    expected = {
        "caption": Captioner.load(target / "run", "cpu").caption(target / "image.png"),
        "digest": file_digest(target / "image.png"),
    }
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_example(Path(__file__).with_name(sys.argv[1]))
