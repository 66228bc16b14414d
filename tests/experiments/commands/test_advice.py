"""What the command line tells a newcomer to type next."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from captionrl.errors import unknown
from experiments.cli.summaries import training_summary
from experiments.config.plan import plan
from experiments.training.runner import Runner, train

ROOT = Path(__file__).parents[3]
DECODER = """
from captionrl.networks.decoders import DECODERS

class Mine(DECODERS["cnn-rnn"]):
    pass
"""


def test_the_next_command_names_a_decoder_of_your_own(command, tiny, tmp_path):
    (tmp_path / "my decoder.py").write_text(DECODER)
    printed = command("train", "rl-scst", decoder=f"{tmp_path}/my decoder.py:Mine", **tiny).out
    (line,) = (line for line in printed.splitlines() if "captionrl evaluate" in line)
    assert command(*shlex.split(line)[1:]).status == 0


@pytest.mark.parametrize(("found", "program"), [(None, ".venv/bin/captionrl"), ("/bin/captionrl", "captionrl")])
def test_the_next_command_needs_no_active_environment(tiny, monkeypatch, found, program):
    outcomes = train("pretrain-xe", tiny)
    monkeypatch.setattr(sys, "argv", [".venv/bin/captionrl"])
    monkeypatch.setattr(shutil, "which", lambda _: found)
    assert f"\n  {program} evaluate " in training_summary("pretrain-xe", outcomes)


@pytest.mark.parametrize(("typed", "meant"), [("decodr", "decoder"), ("encodr", "encoder"), ("DATA", "data")])
def test_the_nearest_key(command, typed, meant):
    assert f"Did you mean '{meant}'?" in command("train", "rl-mlpr", f"{typed}=x").err


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_refuses_a_key_outside_args():
    def dry_run(*words):
        return subprocess.run(["make", "-n", "rl-mlpr", *words], cwd=ROOT, capture_output=True, text=True)

    refused = dry_run("trainer.max_steps=3")
    assert refused.returncode and 'make rl-mlpr ARGS="trainer.max_steps=3"' in refused.stderr
    assert '"data=x" size=small' in dry_run("DATA=x", "ARGS=size=small", "WANDB_MODE=disabled").stdout


def test_a_name_that_begins_a_setting_is_offered_that_one():
    assert "'beam_size'" in str(unknown("setting", "beam", ["beta", "beam_size", "beam_groups"]))


def test_help_cuts_no_summary(command):
    assert "...\n" not in command("--help").out.partition("Commands:")[2]


def test_a_cpu_is_told_of_the_small_size(tiny, monkeypatch, capsys):
    monkeypatch.setattr(Runner, "run_stage", lambda *_: None)
    for size in ("small", "paper"):
        Runner(plan("pretrain-xe", tiny | {"size": size, "scene_count": 64, "trainer.accelerator": "cpu"})).run()
        assert ("size=small suits" in capsys.readouterr().err) == (size == "paper")
