"""Every command of the tutorials runs, at the smallest size and with generated scenes in place of downloads."""

import json
import random
import shlex
from pathlib import Path

import pytest

from datamodules.sources.scenes import draw_scene
from tests.test_docs import blocks

SMALLER = {"data=coco": "data=scenes", "data=flickr8k": "data=scenes", "size=small": "size=tiny"}
SMALLER["trainer.devices=4"] = "trainer.devices=1"  # tests/cluster has several ranks
QUICK = {"train": ["size=tiny"], "prepare": ["size=tiny"], "ablate": ["size=tiny", "seeds=0,1", "jobs=1"]}


@pytest.fixture
def follow(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, commands=True):
        page, printed = f"docs/tutorials/{name}.md", []
        for source in blocks(page, "python") + blocks(page, "yaml"):
            Path(source.split()[1]).write_text(source, "utf-8")
        for line in "".join(blocks(page, "sh")).splitlines() if commands else ():
            _, *words = (SMALLER.get(word, word) for word in shlex.split(line))
            done = command(*dict.fromkeys([*words, *QUICK.get(words[0], ())]))
            assert done.status == 0, f"{line}\n{done.err}"
            printed.append(done.out)
        return printed

    return run


def draw(path, seed):
    path.parent.mkdir(exist_ok=True)
    image, captions = draw_scene(random.Random(seed))
    image.save(path)
    return captions[0]


def test_caption_my_photos(follow):
    (table,) = blocks("docs/tutorials/caption-my-photos.md", "csv")
    for seed, name in enumerate(["dog.jpg", "cat.jpg"]):
        draw(Path("my-photos", name), seed)
    more = "".join(f'{seed}.jpg,"{draw(Path(f"my-photos/{seed}.jpg"), seed)}"\n' for seed in range(2, 8))
    Path("my-photos/captions.csv").write_text(table + more, "utf-8")
    printed = follow("caption-my-photos")
    assert "images: 8" in printed[0] and "first-try" in printed[-2] and Path("my-captioner/model.safetensors").exists()


def test_try_my_reward(follow):
    follow("try-my-reward")
    assert "reward/short" in Path("first-look.html").read_text("utf-8")


@pytest.mark.slow
def test_compare_methods(follow):
    follow("try-my-reward", commands=False)
    assert "short" in follow("compare-methods")[-1]
    assert len(list(Path("runs").glob("*/result.json"))) == 6  # two seeds of XE and of each row, and nothing twice


@pytest.mark.slow
def test_reproduce_a_paper(follow):
    draw(Path("test2014/COCO_test2014_000000000001.jpg"), 0)
    Path("annotations").mkdir()
    listing = {"images": [{"id": 1, "file_name": "COCO_test2014_000000000001.jpg"}]}
    Path("annotations/image_info_test2014.json").write_text(json.dumps(listing))
    follow("reproduce-a-paper")
    assert json.loads(Path("captions_test2014_captionrl_results.json").read_text())[0]["image_id"] == 1


@pytest.mark.slow
def test_use_a_gpu_or_cluster(follow):
    assert "rl-haf" in follow("use-a-gpu-or-cluster")[-1]
