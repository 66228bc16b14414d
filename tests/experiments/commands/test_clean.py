import gc
import json
import shutil
from pathlib import Path

import pytest

from experiments import train
from experiments.ablation.command import prepare_study
from experiments.ablation.record import RowRecord, RunRecord, StudyRecord
from experiments.config.plan import plan
from experiments.training.folders import stage_lock
from experiments.training.runner import Runner
from tests.datamodules.test_shards import parquet_data

KEYS = {"size": "tiny", "cache_dir": "cache", "scene_count": 8, "trainer.max_steps": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        run = train("rl-scst", KEYS)
    return folder, run.earlier[0].dir.name, run.dir.name


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """The folders of an XE stage and of its RL stage."""
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return [tmp_path / "runs" / name for name in trained[1:]]


@pytest.fixture
def clean(command):
    def run(*arguments, **keys):
        gc.collect()
        folders = command("clean", *arguments, "--json", cache_dir="cache", **keys).json["folders"]
        return {Path(each["path"]).name.partition("-")[0]: each["kept_because"] for each in folders}

    return run


def key_of(folder):
    return json.loads((folder / "run.json").read_text())["key"]


def test_it_removes_only_when_told_to(project, clean, command):
    xe, rl = project
    assert clean() == {}
    (rl / "result.json").unlink()
    assert clean() == {"rl": None} and "add --yes" in command("clean").out and rl.exists()
    assert clean("--yes") == {"rl": None} and not rl.exists() and xe.exists()
    assert clean(older_than=1) == {}
    assert clean("--yes", older_than=0) == {"pretrain": None, "patches": None}
    assert not [path for path in Path("runs").iterdir() if path.is_dir()] and not list(Path("cache/features").iterdir())
    assert not train("rl-scst", KEYS).reused


def test_a_named_run_stays_with_all_that_it_needs(project, clean, command):
    xe, rl = project
    command("name", rl, "mine")
    assert clean("--yes", older_than=0) == clean(xe, "--yes") == {"pretrain": f"{rl.name} was trained from it"}
    assert clean("mine", "--yes") == {"rl": None} and not Path("runs/mine").is_symlink() and xe.exists()


def test_a_checkpoint_that_was_named_as_a_start_stays(project, clean):
    xe, rl = project
    later = train("rl-scst", KEYS | {"start_from": rl}).dir
    assert clean(xe, rl) == {"rl": f"{later.name} was trained from it", "pretrain": f"{rl.name} was trained from it"}


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_study_keeps_its_stages_until_it_is_removed_itself(project, clean, has_begun):
    xe, rl = project
    record = StudyRecord("", None, "val", [RowRecord("row", [RunRecord(0, key_of(rl))])])
    if not has_begun:
        shutil.rmtree(rl)
        record.stages = [key_of(xe)]
    record.save(study := Path("runs/studies/mine-1"))
    assert all(found := clean("--yes", older_than=0).values()) and len(found) == 1 + has_begun and xe.exists()
    assert clean(study, "--yes") == {"mine": None} and not any(clean(older_than=0).values())


def test_what_a_running_job_needs_stays(project, clean):
    xe, rl = project
    with stage_lock(Path("runs"), key_of(rl)):
        assert clean("--yes", older_than=0) == {
            "rl": "a running job needs it",
            "pretrain": f"{rl.name} was trained from it",
        }
    shutil.rmtree(rl)
    between_stages = Runner(plan("rl-scst", KEYS))
    between_stages.run(leave_last=True)
    assert clean("--yes", older_than=0) == {"pretrain": "a running job needs it"} and xe.exists()


def test_another_projects_job_keeps_its_features_and_shards(project, clean, tmp_path):
    data = {"data": str(parquet_data(tmp_path / "set")), "encoder": "patches", "runs_dir": "elsewhere"}
    job = Runner(plan("pretrain-xe", KEYS | data))
    job.prepare()
    for stage in project:
        shutil.rmtree(stage)
    before = {*Path("cache").glob("unpacked/*/source"), job.data_for(job.stages[0]).store.folder}
    clean("--yes")
    assert len(before) == 5 and all(path.exists() for path in before)
    del job
    clean("--yes")
    assert not any(path.exists() for path in before)


def test_any_other_folder_is_refused(project, command):
    assert "is not a stage or a study" in command("clean", "cache", "--yes").err and Path("cache").exists()


def test_a_name_is_looked_up_in_the_given_runs_dir_and_takes_no_age(project, clean, command):
    xe, rl = project
    shutil.copytree("runs", "other")
    assert "is not a stage or a study" in command("clean", rl, "--yes", runs_dir="other").err
    assert "not both" in command("clean", rl, "--yes", older_than=30).err
    clean("rl-scst", "--yes", runs_dir="other")
    assert rl.exists() and not Path("other", rl.name).exists() and Path("other", xe.name).exists()


def test_a_study_that_has_not_begun_keeps_the_checkpoint_that_it_names(project, clean):
    xe, rl = project
    Path("study.yaml").write_text(f"rows: {{more: {{recipe: rl-scst, start_from: {rl}}}}}")
    design, _ = prepare_study("study.yaml", KEYS | {"seeds": "0"})
    StudyRecord.of(design, {}).save(design.folder)
    clean("--yes", older_than=0)
    assert xe.exists() and rl.exists()


def test_a_run_stays_finished_when_an_earlier_one_with_other_files_goes(project, clean):
    Path("mine.py").write_text("def size(rollout):\n    return [len(open('words').read())] * len(rollout.captions)\n")
    keys, runs = KEYS | {"rewards.size.use": "mine.py:size"}, []
    for words in ("one", "three"):
        Path("words").write_text(words)
        runs.append(train("rl-scst", keys).dir)
    clean(runs[0], "--yes")
    assert not (runs[0] / "model.ckpt").exists()
    assert (again := train("rl-scst", keys)).reused and again.dir == runs[1]
