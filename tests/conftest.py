import json
import os
import sys
from dataclasses import dataclass

import pytest
import torch

from experiments import cli
from experiments.training import runner

os.environ["WANDB_MODE"] = "disabled"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "cluster" or "ablated" in item.fixturenames:  # these start processes
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fixed_shapes(monkeypatch):
    """The CPU takes a GPU's form of each step."""
    monkeypatch.setattr("captionrl.runtime.shapes.FIXED_SHAPE_DEVICES", ("cpu",))


@pytest.fixture(params=["packed", "fixed"])
def either_form(request):
    if request.param == "fixed":
        request.getfixturevalue("fixed_shapes")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """The default cache is under HOME. Checks on real data keep the user's, for its downloaded backbones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))  # noqa: PTH111
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Keys for tiny runs that share their finished stages."""
    return {"size": "tiny", "runs_dir": str(tmp_path_factory.mktemp("runs"))}


@pytest.fixture(scope="session")
def mlpr_run(tiny):
    """An MLPR model that has learnt enough to tell scenes apart."""
    keys = {"pretrain-xe.trainer.max_epochs": 12}
    return runner.train("rl-mlpr", tiny | keys)[-1].folder.path


@pytest.fixture(scope="session")
def haf_run(tiny):
    return runner.train("rl-haf", tiny)[-1].folder.path


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `captionrl ...` in this process. Any exception but an exit fails the test, as a traceback would."""

    def run(*arguments, **keys):
        words = [*map(str, arguments), *(f"{key}={value}" for key, value in keys.items())]
        monkeypatch.setattr(sys, "argv", ["captionrl", *words])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Finished(stop.value.code or 0, *capsys.readouterr())

    return run
