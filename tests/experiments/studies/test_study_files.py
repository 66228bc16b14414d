"""Reading and planning studies. Nothing here trains."""

import re
from pathlib import Path

import pytest

from captionrl.errors import UserError
from experiments.ablation.design import Design
from experiments.ablation.study import BUILT_IN, read_study
from experiments.config.keys import parse_arguments

SHRUNK = "size=small pretrain-xe.trainer.max_epochs=3 rl-scst.trainer.max_steps=50 rl-scst.batch_size=16"
TWO_ROWS = "rows:\n  a: rl-scst\n  b: {recipe: rl-scst, control: a, %s}\n"


@pytest.fixture
def design(tmp_path, tiny):
    def make(study, keys=""):
        if ":" in study:
            (tmp_path / "study.yaml").write_text(study)
            study = str(tmp_path / "study.yaml")
        return Design(read_study(study, tiny | parse_arguments(["scene_count=64", *keys.split()])))

    return make


def last(design, row):
    return design.runs[row][design.study.seeds[0]].stage


@pytest.mark.parametrize("keys", ["size=paper", "size=small", SHRUNK], ids=["paper", "small", "shrunk"])
@pytest.mark.parametrize("study", BUILT_IN)
@pytest.mark.slow
def test_every_shipped_comparison_has_equal_steps_and_two_models(design, study, keys):
    if study == "pretrained":  # it has no word decoder to shrink, and its own model would be downloaded
        keys = "size=tiny vlm-xe.trainer.max_epochs=2" if keys == SHRUNK else f"{keys} model=tiny"
    planned = design(study, keys)
    pairs = [(name, control) for name in planned.runs for control in planned.controls(name)]
    assert len(pairs) >= 5 and all(planned.steps[name] == planned.steps[control] for name, control in pairs)
    assert list(planned.cautions()) == []


def test_a_recipes_name_stands_for_those_that_extend_it(design):
    keys = "haf-ren.trainer.max_epochs=1 rl-scst.trainer.max_epochs=2 trainer.max_epochs=3 ren.width=8"
    planned = design("haf", f"rows=sn-ren,topdown-scst {keys}")
    epochs = {task.stage.name: task.stage.config.trainer["max_epochs"] for task in planned.tasks.values()}
    three, two = ("haf-xe", "topdown-xe", "pretrain-sn"), ("haf-scst", "haf-sn", "topdown-scst")
    assert epochs == dict.fromkeys(three, 3) | dict.fromkeys(two, 2) | {"rl-haf": 1, "scst-longer": 1}
    assert last(planned, "sn-ren").config.ren.width == 8 and last(planned, "scst-longer").config.ren is None


def test_rows_bring_their_first_control_and_share_stages(design):
    planned = design("mlpr", "rows=full,no-guidance seeds=4,7")
    assert list(planned.runs) == ["xe-longer", "no-sentence-policy", "no-guidance", "full"]
    assert planned.controls("full") == ["xe-longer", "no-guidance"]
    assert len(planned.tasks) == 2 * 6  # one XE and one embedding for each seed
    for seed, task in planned.runs["full"].items():
        assert {each.stage.config.seed for each in (task, *task.inputs)} == {seed}


def test_whose_key_wins(design):
    study = """
    extends: baselines
    samples: 4
    tiny: {batch_size: 4}
    pretrain-xe: {trainer.max_epochs: 9}
    rows:
      critic: null
      none: {optimiser.lr: 0.5, decoder: topdown, tiny: {samples: 7}}
    """
    planned = design(study, "baseline=frozen trainer.max_epochs=1")
    xe, rl = (stage.config for stage in last(planned, "none").lineage())
    assert (xe.decoder.use, xe.optimiser.lr, xe.trainer["max_epochs"], xe.batch_size) == ("topdown", 0.01, 1, 4)
    assert (rl.baseline, rl.optimiser.lr, rl.samples, last(planned, "frozen").config.samples) == ("none", 0.5, 7, 4)
    assert "critic" not in planned.runs
    assert [line.partition(" are ")[0] for line in planned.cautions()] == ["greedy and frozen"]


def test_a_key_that_undoes_a_sweep_is_named(design):
    (caution,) = design("haf", "rows=ren-1,ren-5 ren.gamma=10").cautions()
    assert caution.startswith("ren-1 and ren-5 are the same model.")


def test_a_checkpoints_steps_are_not_taken_for_none(design, mlpr_run):
    with pytest.raises(UserError, match="do not start from the same checkpoint"):
        design("rewards", f"rows=scst start_from={mlpr_run} rl-scst.trainer.max_epochs=9")
    unknown, shared = design(TWO_ROWS % f"start_from: {mlpr_run}").cautions()
    assert "whose steps are unknown" in unknown and shared.startswith("All seeds of b start from one model")


def test_the_plan_says_when_steps_differ_and_trains_nothing(command, tmp_path):
    (tmp_path / "study.yaml").write_text(TWO_ROWS % "trainer.max_epochs: 3")
    plan = command("ablate", tmp_path / "study.yaml", "--plan", size="tiny", seed=5, runs_dir=tmp_path / "runs").out
    assert "b has 30 steps and its control a has 18" in plan and "With one seed" in plan and "Seeds: 5." in plan
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("study", "keys", "message"),
    [
        ("reward", "", "Did you mean 'rewards'?"),
        ("missing.yaml", "", "There is no study file"),
        ("title: x", "", "has no rows"),
        ("extends: study.yaml", "", "extends itself"),
        ("rows:\n- recipe: rl-scst", "", "with no dash"),
        ("rows: {a: rl-scst, a: rl-mlpr}", "", "duplicate key"),
        ("rows: {off: rl-scst}", "", "needs quotes"),
        ("rows: {a: {samples: 2}}", "", "needs a recipe"),
        ("rows: {a: rl-scts}", "", "In the row 'a': Unknown recipe 'rl-scts'. Did you mean 'rl-scst'?"),
        ("rows: {a: pretrain-sn}", "", "trains no captioner"),
        ("rows: {a: {recipe: rl-scst, control: a}}", "", "names itself"),
        ("rows: {first: rl-scst, b: {recipe: rl-scst, control: frist}}", "", "Did you mean 'first'?"),
        ("rows: {a: pretrain-xe, b: {recipe: rl-scst, steps_of: a}}", "", "cannot take the 12 steps of 'a'"),
        (TWO_ROWS % "contrl: a", "", "Did you mean 'control'?"),
        (TWO_ROWS % "published: '1,1'", "", "as a number"),
        (TWO_ROWS % "paper: 1.1", "", "published"),
        (TWO_ROWS % "scene_count: 32", "", "have different test images"),
        (TWO_ROWS % "seed: 1", "", "give seeds=0,1,2"),
        (TWO_ROWS % "", "seeds=0,0", "different whole numbers"),
        (TWO_ROWS % "", "rows=c", "Choose from: a, b."),
        (TWO_ROWS % "", "row=a", "Did you mean 'rows'?"),
        (TWO_ROWS % "", "split=train", "Unknown split"),
        (TWO_ROWS % "", "ren.gamma=1", "No row has"),
        (TWO_ROWS % "", "rewards.sn.margin=1", "No row has"),
        (TWO_ROWS % "", "b.samples=2", "must start with the name of a recipe"),
        (TWO_ROWS % "", "trainer.devices=2", "jobs=N"),
        (TWO_ROWS % "", "trainer.max_epochs=-1", "must end"),
        (TWO_ROWS % "", "trainer.max_epochs=many", "whole number"),
        (TWO_ROWS % "", "trainer.max_time=00:00:01:00", "equal steps"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named(design, study, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        design(study, keys)


def test_the_guides_studies_plan(design):
    page = (Path(__file__).parents[3] / "docs" / "ablations.md").read_text("utf-8")
    studies = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert [list(design(study).cautions()) for study in studies] == [[], []]


def test_a_rows_decoder_reaches_the_stage_that_its_xe_goes_on_from(design):
    planned = design("rows:\n  a: {recipe: pretrain-xe, start_from: pretrain-xe, decoder: transformer}\n")
    assert last(planned, "a").lineage()[0].config.decoder.use == "transformer"


def test_a_recipe_with_a_size_of_its_own_needs_the_study_to_have_one(tmp_path):
    (tmp_path / "study.yaml").write_text("rows:\n  a: rl-best\n")
    with pytest.raises(UserError, match="Give the study a size"):
        Design(read_study(str(tmp_path / "study.yaml"), {"data": str(tmp_path)}))
