"""What a stage was run with: the code, the libraries and the hardware."""

import json
import platform
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric

PACKAGES = ("captionrl", "torch", "pytorch-lightning", "torchmetrics", "torchvision", "timm", "numpy", "wandb")
EXTRAS = ("transformers", "peft")  # if the process has used them


def describe_start(fabric: Fabric) -> dict[str, Any]:
    device = fabric.device
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "arguments": sys.argv[1:],
        "ranks": fabric.world_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "commit": _commit(),
        "versions": _versions(),
    }


def _versions() -> dict[str, str]:
    names = [*PACKAGES, *(name for name in EXTRAS if name in sys.modules)]
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in names}


@cache
def _commit() -> str | None:
    """Of the checkout that the code runs from, or of the git URL that it was installed from. A wheel has none."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
    origin = json.loads(metadata.distribution("captionrl").read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit
