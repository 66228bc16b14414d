"""Which edits to the built-in code change which stages' keys."""

import ast
import dataclasses
import functools
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from captionrl.decoding import DecodeSettings, decode
from captionrl.metrics.bleu import bleu_from_counts
from captionrl.metrics.cider import cider_d
from captionrl.networks.decoders import DECODERS, Decoder, DecoderSettings
from captionrl.networks.ren import RevaluationNetwork
from captionrl.networks.sentence import SentenceNetwork
from captionrl.policies import Policy
from captionrl.runtime.plugins.code_digest import OWN_PACKAGES, SOURCE, SourceTree
from captionrl.runtime.progress import notice, track
from datamodules.loading import TrainingSampler
from experiments import cli
from experiments.config.plan import Stage, plan
from experiments.config.schema import XeConfig
from experiments.report.subject import ReportInput
from experiments.training import stage_keys
from experiments.training.builder import Builder
from experiments.training.runner import Runner
from experiments.training.stage_code import NEVER, stage_code
from experiments.training.stage_keys import stage_key
from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.callbacks.best import BestModel
from lightning_modules.callbacks.curves import Curves
from lightning_modules.callbacks.wandb_run import WandbRun
from lightning_modules.embedding import ranking_loss
from lightning_modules.rl import baselines
from lightning_modules.rl.objectives import policy_loss
from lightning_modules.rl.ren import ren_loss
from lightning_modules.rl.sample_curves import SampleCurves
from lightning_modules.rl.settings import RlSettings
from lightning_modules.xe import XeModule, XeSettings
from rewards.credit.word_rewards import WordRewardCredit
from rewards.overlap import CiderReward

ROOT = Path(__file__).parents[3]
STAGES = {
    "xe": ("pretrain-xe", {"decoder": "fed-lstm"}),
    "transformer": ("pretrain-xe", {"decoder": "transformer", "weight_averaging": 0.9}),
    "embedding": ("pretrain-embedding", {}),
    "cider": ("rl-scst", {"decoder": "fed-lstm"}),
    "bleu": ("rl-scst", {"decoder": "fed-lstm", "rewards.bleu.weight": 1, "baseline": "leave-one-out"}),
    "haf": ("rl-haf", {"rewards.sn.weight": 1, "baseline": "frozen"}),
}
RL = {"cider", "bleu", "haf"}
CAPTIONERS = RL | {"xe", "transformer"}


@functools.cache
def stages():
    return {name: plan(*asked)[-1] for name, asked in STAGES.items()}


class Clone:
    """A copy of the source. Keys here leave out the inputs, so each shows what its own stage uses."""

    def __init__(self, root):
        self.root, self.originals = root, {}

    def file(self, part):
        return self.root / Path(inspect.getfile(inspect.unwrap(part))).relative_to(ROOT)

    def write(self, file, text):
        self.originals.setdefault(file, file.read_text("utf-8") if file.exists() else "")
        file.write_text(text, "utf-8")

    def replace(self, part, old, new):
        text = self.file(part).read_text("utf-8")
        assert old in text
        self.write(self.file(part), text.replace(old, new))

    def add_statement(self, part, statement="edited = 1"):
        tree = node = ast.parse(self.file(part).read_bytes())
        for name in part.__qualname__.split("."):
            node = next(each for each in node.body if getattr(each, "name", None) == name)
        node.body += ast.parse(statement).body
        self.write(self.file(part), ast.unparse(tree))

    def changed(self, asked=None):
        edited = SourceTree(self.root)
        asked = asked or stages()
        return {name for name, stage in asked.items() if stage_key(stage, "", {}, edited) != stage_key(stage, "", {})}


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    root = tmp_path_factory.mktemp("clone")
    for package in OWN_PACKAGES:
        shutil.copytree(ROOT / package, root / package, ignore=shutil.ignore_patterns("__pycache__"))
    return root


@pytest.fixture
def clone(copied):
    clone = Clone(copied)
    yield clone
    for file, text in clone.originals.items():
        file.write_text(text, "utf-8")


@pytest.mark.parametrize(
    ("part", "stale"),
    [
        (bleu_from_counts, {"bleu"}),
        (CiderReward.__call__, RL),
        (cider_d, CAPTIONERS),  # it picks the best model
        (policy_loss, RL),
        (ranking_loss, {"embedding"}),
        (baselines._centred, {"bleu"}),
        (XeModule.training_step, {"xe", "transformer"}),
        (Builder._rl, RL),
        (DECODERS["transformer"], {"transformer"}),
        (DECODERS["fed-lstm"], {"xe", "cider", "bleu"}),
        (Decoder.score, CAPTIONERS),
        (decode, CAPTIONERS),
        (ren_loss, {"haf"}),
        (WordRewardCredit, RL),
        (Policy.teacher_force, CAPTIONERS),
        (RevaluationNetwork, {"haf"}),
        (SentenceNetwork, {"haf", "embedding"}),
        (WeightAveraging, {"transformer"}),
        (TrainingSampler.__iter__, set(STAGES)),
        (BestModel.keep, set(STAGES)),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
@pytest.mark.slow
def test_an_edit_changes_the_keys_of_the_stages_that_use_it(clone, part, stale):
    clone.add_statement(part)
    assert clone.changed() == stale


def test_logging_reports_and_the_command_line_change_no_key(clone):
    for part in (Curves, WandbRun, SampleCurves, notice, track, ReportInput, cli.main, Runner):
        clone.add_statement(part)
    assert clone.changed() == set()


def test_comments_docstrings_annotations_and_messages_change_no_key(clone):
    clone.replace(XeModule, "batch: Batch, _: int) -> StepOutput:", 'batch: int, _):  # why\n        """Said."""')
    clone.replace(XeModule, "        loss = ", "        loss: float = ")
    clone.replace(Builder, "Lower min_count.", "Try a lower min_count.")
    clone.add_statement(policy_loss, "'Only words.'")
    assert clone.changed() == set()


def test_moving_a_definition_changes_no_key(clone):
    text = inspect.getsource(baselines._centred)
    clone.write(clone.file(baselines._centred).with_name("moved.py"), text)
    clone.replace(baselines._centred, text, f"lazy from {baselines.__package__} import moved as elsewhere\n")
    clone.replace(baselines._centred, "_centred(", "elsewhere._centred(")
    assert clone.changed() == set()
    clone.write(clone.file(baselines._centred).with_name("moved.py"), text.replace(":1]", ":2]"))
    assert clone.changed() == {"bleu"}


def test_an_import_inside_a_function_is_followed(clone):
    clone.add_statement(ranking_loss, f"from {bleu_from_counts.__module__} import bleu_from_counts")
    before = stage_key(stages()["embedding"], "", {}, SourceTree(clone.root))
    clone.add_statement(bleu_from_counts)
    assert stage_key(stages()["embedding"], "", {}, SourceTree(clone.root)) != before


def test_an_edit_after_the_source_was_read_is_not_seen(clone):
    read_earlier = SourceTree(clone.root)
    clone.add_statement(XeModule)
    assert stage_key(stages()["xe"], "", {}, read_earlier) == stage_key(stages()["xe"], "", {})


def test_a_named_checkpoint_brings_its_decoder(clone, mlpr_run, tiny):
    started = {"started": plan("rl-scst", tiny | {"start_from": str(mlpr_run)})[-1]}
    clone.add_statement(DECODERS["transformer"])
    assert clone.changed(started) == set()
    clone.add_statement(DECODERS[plan("rl-mlpr", tiny)[0].config.decoder.use])
    assert clone.changed(started) == {"started"}


def test_a_users_part_depends_on_the_built_in_code_that_it_imports(clone, tmp_path):
    transformer = DECODERS["transformer"]
    (tmp_path / "mine.py").write_text(f"import {transformer.__module__} as t\nclass Mine(t.Transformer): ...")
    own = {"own": plan("pretrain-xe", {"decoder": f"{tmp_path}/mine.py:Mine"})[-1]}
    clone.add_statement(DECODERS["haf"])
    assert clone.changed(own) == set()
    clone.add_statement(transformer)
    assert clone.changed(own) == {"own"}


def test_the_fields_and_checks_of_settings_are_not_code(clone):
    for settings in (XeSettings, RlSettings, DecoderSettings, DecodeSettings):
        clone.add_statement(settings, "novelty: float = 0.5")
        clone.add_statement(settings.__post_init__, "assert self.novelty > 0")
    clone.replace(RlSettings, "samples: int = 5", "samples: int = 6")  # its value counts instead
    assert clone.changed() == set()


def test_a_default_that_no_key_can_set_counts_where_the_code_reads_it(clone):
    clone.replace(DecodeSettings, "length_penalty: float = 0.0", "length_penalty: float = 1.0")
    assert clone.changed() == CAPTIONERS


def test_a_setting_counts_if_it_is_not_at_its_default_or_the_code_reads_it(monkeypatch):
    config = stages()["xe"].config
    before = stage_key(Stage("xe", config), "", {})
    for name, matters in (("label_smoothing", True), ("novelty", False)):
        with monkeypatch.context() as patch:
            field = dataclasses.field(default=0.25)
            field.name, field._field_type, field.init = name, dataclasses._FIELD, False
            patch.setitem(XeConfig.__dataclass_fields__, name, field)
            keys = []
            for default, value in ((0.25, 0.25), (0.5, 0.5), (0.5, 0.75)):
                field.default = default
                patch.setattr(config, name, value, raising=False)
                keys.append(stage_key(Stage("xe", config), "", {}))
        assert len({before, *keys}) == (4 if matters else 2)
        assert (keys[1] != before) == matters


@pytest.mark.slow
def test_keys_are_the_same_in_another_process():
    script = (
        "from experiments.config.plan import plan; from experiments.training.stage_keys import stage_key\n"
        "print(*(stage_key(stage, '', {}) for stage in plan('rl-haf', {})))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert printed.split() == [stage_key(stage, "", {}) for stage in plan("rl-haf", {})]


@pytest.mark.parametrize("recipe", ["rl-haf", "rl-mlpr"])
@pytest.mark.slow
def test_all_code_that_runs_in_a_training_step_is_in_the_key(recipe, tiny, tmp_path):
    """Fails when a new class is reached only through an argument. Add that class to ROOTS or ONLY_WITH."""
    runner = Runner(plan(recipe, tiny | {"runs_dir": str(tmp_path), "trainer.max_steps": 1}))
    never = {each.__code__ for each in NEVER if inspect.isfunction(each)}
    never |= {each.__code__ for kind in NEVER for each in vars(kind).values() if inspect.isfunction(each)}
    ran = set()

    def note(frame, event, _):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        if event == "call" and module.partition(".")[0] in OWN_PACKAGES and not name.startswith(("<", "__create")):
            while frame and frame.f_code not in never:
                if frame.f_code.co_name in ("training_step", "validation_step", "__getitem__"):
                    return ran.add((module, name))
                frame = frame.f_back

    for stage in runner.stages:
        ran.clear()
        sys.setprofile(note)
        try:
            runner.run_stage(stage)
        finally:
            sys.setprofile(None)
        code = stage_code(SOURCE, frozenset(stage_keys._classes(stage.config)), stage_keys._names(stage))
        counted = {(each.module, each.name) for each in code.definitions}
        missed = set()
        for module, name in ran:
            definitions = SOURCE._modules[module].definitions if module in SOURCE._modules else {}
            found = definitions.get(".".join(name.split(".")[:2])) or definitions.get(name.split(".")[0])
            if not found or (found.module, found.name) not in counted:
                missed.add(name)
        assert len(ran) > 20 and missed <= {"blamed"}
