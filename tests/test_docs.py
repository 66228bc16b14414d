"""The docs' examples run, and the docs name what exists."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from experiments.config.keys import keys_of
from experiments.config.recipe import NAMES
from experiments.config.schema import MODULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(("page", "count"), [("docs/extending.md", 8), ("docs/recipes.md", 4), ("docs/python.md", 2)])
@pytest.mark.slow
def test_the_guides_commands_run(page, count, command, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in blocks(page, "python") + blocks(page, "yaml"):
        if source.startswith("# my"):
            assert len(source.splitlines()) < 30
            (tmp_path / source.split()[1]).write_text(source, "utf-8")
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    assert len(lines) == count
    for _, *arguments in lines:
        last = command(*arguments, "--json", **tiny).json["stages"][-1]
        own = [argument.replace("metrics=", "metrics=bleu,rouge,cider,") for argument in arguments]
        own = [argument for argument in own if argument.startswith(("decoder=my", "metrics="))]
        assert command("evaluate", last["dir"], *own, "--json", split="val").json == last["val"]


@pytest.mark.slow
def test_the_python_guide_runs_as_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("\n".join(blocks("docs/python.md", "python")), "utf-8")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0 and "nanobind" not in ended.stderr, ended.stderr
    assert all(text in ended.stdout for text in ("'control': 'scst'", "'test/CIDEr'", "'caption'"))
    assert ended.stderr.count("Stages left to train") == 1
    assert '"reward/short"' in next(tmp_path.glob("runs/short-*/curves.jsonl")).read_text()


def test_the_least_data_trains_and_its_curves_are_read(command, tiny, tmp_path, capsys):
    (table,) = blocks("docs/data.md", "csv")
    (tmp_path / "captions.csv").write_text(table, "utf-8")
    for shade, line in enumerate(table.splitlines()[1:]):
        Image.new("L", (32, 32), 60 * shade).save(tmp_path / line.split(",")[0])
    (stage,) = command("train", "pretrain-xe", "--json", data=tmp_path, **tiny).json["stages"]
    (source,) = blocks("docs/logging.md", "python")
    exec(source.replace("runs/rl-mlpr-KEY", stage["dir"]), {})
    assert capsys.readouterr().out.startswith("[(1, ")


def test_every_key_and_recipe_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    keys = {key for schema in MODULES.values() for key in keys_of(schema, "") if not key.startswith("trainer.")}
    assert [name for name in sorted(keys) + NAMES if f"`{name}`" not in text] == []


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
