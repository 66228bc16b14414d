"""A stage is stale when a file that the user's code read has changed."""

import json
import shutil
from pathlib import Path

import pytest

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, find_part
from experiments.ablation.design import Design
from experiments.ablation.study import read_study
from experiments.config.plan import plan
from experiments.training.folders import StageFolder
from experiments.training.runner import DataSets, train
from experiments.training.stage_files import StageFiles, contents_read
from tests.cluster.harness import Command

HEADER = """
import functools, json, os, shutil, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
HERE = Path(__file__).parent
FILE = HERE / "bonus.txt"
"""
REWARD = """
@functools.cache
def bonus():
    return float(FILE.read_text())
def reward(rollout):
    return [bonus()] * len(rollout.captions)
"""
KEY = "0" * 12


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "bonus.txt").write_text("1")
    monkeypatch.chdir(folder)
    return folder


class Recorded:
    """Runs a user's reward as a stage would, with no training."""

    def __init__(self, tiny, source=None):
        if source:
            Path("mine.py").write_text(HEADER + source)
        stage = plan("rl-scst", tiny | {"runs_dir": "runs", "rewards.x.use": "mine.py:reward"})[-1]
        self.files = StageFiles(stage, DataSets().of(stage))

    def key(self):
        return self.files.current_key(KEY)

    def run(self, inputs=(), between=lambda: None):
        folder = StageFolder.find(Path("runs"), "rl-scst", self.key())
        with self.files.recording(folder, inputs, rank=0):
            for _ in range(2):
                with blamed("The reward"):
                    find_part("reward", "mine.py:reward", {})(self.files.data.images[0].path)
                between()
        return folder


@pytest.mark.parametrize(
    "source",
    [
        "TEXT = FILE.read_text()\ndef reward(_): ...",
        "def reward(_): open('bonus.txt').close()",
        "def reward(_):\n    with ThreadPoolExecutor() as pool: pool.submit(FILE.read_text).result()",
        "@functools.cache\ndef reward(_): FILE.read_text()",
        "def reward(_):\n    tempfile.NamedTemporaryFile(dir=HERE).close()\n    FILE.read_text()",
    ],
    ids=["import", "relative", "thread", "cached", "beside a temporary file"],
)
def test_each_content_of_a_file_has_its_own_key(project, tiny, source):
    stage, keys = Recorded(tiny, source), []
    find_part("reward", "mine.py:reward", {})(stage.files.data.images[0].path)  # as an earlier stage would
    for text in ("1", "22", "333", "1", "22"):
        (project / "bonus.txt").write_text(text)
        keys.append(stage.key())
        stage.run()
        assert stage.key() == keys[-1]
    assert len(set(keys)) == 3 and keys[3:] == keys[:2]


def test_libraries_images_and_the_codes_own_files_are_left_out(project, tiny):
    source = """
def reward(image):
    import wave
    image.read_bytes(), Path(json.__file__).read_bytes(), open(os.devnull).close()
    if Path("/proc/uptime").exists():
        Path("/proc/uptime").read_bytes()
    try:
        Path("cache.txt").read_text()
    except FileNotFoundError:
        Path("cache.part").write_text("kept")
        os.replace("cache.part", "cache.txt")
    with tempfile.TemporaryDirectory() as folder:
        Path(shutil.copy(FILE, folder)).read_text()
"""
    assert [name for name, _ in contents_read(Recorded(tiny, source).run())] == ["bonus.txt"]


def test_a_file_that_was_missing_or_that_changed_while_training_is_stale(project, tiny):
    stage = Recorded(tiny, "def reward(_):\n    try: open('more.txt').close()\n    except OSError: ...")
    stage.run()
    assert stage.key() == KEY
    (project / "more.txt").write_text("1")
    second = stage.key()
    stage.run(between=lambda: (project / "more.txt").write_text("22"))
    (project / "more.txt").write_text("1")
    assert len({KEY, second, stage.key()}) == 3


def test_a_stage_inherits_its_inputs_records(project, tiny):
    earlier = Recorded(tiny, "def reward(_): FILE.read_text()").run()
    earlier = StageFolder(earlier.path.rename("earlier"))
    stage = Recorded(tiny, "def reward(_): ...")
    stage.run([earlier])
    (project / "bonus.txt").write_text("2")
    assert stage.key() != KEY


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("file", ["FILE", "Path('bonus.txt')"])
def test_a_copied_or_moved_project_keeps_its_stages_and_sees_its_own_edits(project, tiny, monkeypatch, carry, file):
    Recorded(tiny, f"def reward(_): {file}.read_text()").run()
    monkeypatch.chdir(carry(project, project.with_name("other")))
    assert Recorded(tiny).key() == KEY
    Path("bonus.txt").write_text("2")
    assert Recorded(tiny).key() != KEY


def test_editing_a_rewards_data_file_trains_again_and_restoring_it_finds_the_old_run(project, tiny, mlpr_run):
    (project / "mine.py").write_text(HEADER + REWARD)
    keys = tiny | {"start_from": str(mlpr_run), "rewards.x.use": "mine.py:reward", "trainer.max_steps": 1}

    def run(bonus, seed=0):
        (project / "bonus.txt").write_text(str(bonus))
        (outcome,) = train("rl-scst", keys | {"seed": seed})
        assert {row["reward/x"] for row in outcome.folder.read_curves() if "reward/x" in row} == {bonus}
        assert outcome.folder.origin()["method"] == outcome.method
        return outcome

    first, edited, restored, other_seed = run(1), run(2), run(1), run(2, seed=1)
    assert [each.reused for each in (first, edited, restored, other_seed)] == [False, False, True, False]
    assert restored.folder == first.folder != edited.folder
    assert other_seed.method == edited.method != first.method

    design = design_of({"mine": {"rewards.x.use": "mine.py:reward"}}, keys)
    assert [task.key for task in design.runs["mine"].values()] == [edited.key, other_seed.key]


def design_of(rows, keys):
    rows = {name: {"recipe": "rl-scst", **own} for name, own in rows.items()}
    Path("study.yaml").write_text(json.dumps({"seeds": [0, 1], "rows": rows}))
    return Design(read_study("study.yaml", {key: value for key, value in keys.items() if key != "rewards.x.use"}))


def test_a_study_refuses_copies_of_a_file_that_it_cannot_tell_apart(project, tiny):
    (project / "mine.py").write_text(HEADER + REWARD)
    copy = shutil.copytree(project, project.with_name("copy"))
    rows = {folder.name: {"rewards.x.use": f"{folder}/mine.py:reward"} for folder in (project, copy)}
    with pytest.raises(UserError, match="copies of one Python file"):
        design_of(rows, tiny)


@pytest.mark.slow
def test_a_file_that_a_decoder_reads_on_one_rank_only_counts(project, tiny):
    source = """
import torch.distributed as dist
from captionrl.networks.decoders import DECODERS
class Mine(DECODERS["fed-lstm"]):
    def encode(self, features):
        if dist.is_initialized() and dist.get_rank() == 1:
            FILE.read_text()
        return super().encode(features)
"""
    (project / "mine.py").write_text(HEADER + source)
    keys = tiny | {"decoder": f"{project}/mine.py:Mine", "trainer.max_steps": 1, "trainer.accelerator": "cpu"}
    Command("train", "pretrain-xe", *(f"{key}={value}" for key, value in keys.items()), "--json", ranks=2).wait()
    assert train("pretrain-xe", keys)[0].reused
    (project / "bonus.txt").write_text("2")
    assert not train("pretrain-xe", keys)[0].reused
