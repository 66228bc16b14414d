"""A model is never scored on what it trained on, and no command writes over what it reads."""

import json
import random
import shutil

import pytest
import torch
from PIL import Image

from datamodules.prepared import DataSettings, PreparedData
from datamodules.sources.scenes import draw_scene
from experiments.training.runner import train

IMAGES = 60


def write_table(folder, name=str, split=None, column="split"):
    rows = [
        f"{name(f'{number}.png')},{caption}" + (f",{split(number)}" if split else "")
        for number in range(IMAGES)
        for caption in draw_scene(random.Random(number))[1]
    ]
    (folder / "captions.csv").write_text("\n".join(["image,caption" + (f",{column}" if split else ""), *rows]))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(IMAGES):
        draw_scene(random.Random(number))[0].save(folder / f"{number}.png")
    write_table(folder)
    return folder


@pytest.fixture
def keys(photos, tmp_path):
    return {"size": "tiny", "data": str(photos), "runs_dir": str(tmp_path / "runs"), "trainer.max_epochs": 6}


@pytest.fixture
def run(keys):
    return train("pretrain-xe", keys)[0].folder.path


def rename(photos, name):
    for number in range(IMAGES):
        (target := photos / name(f"{number}.png")).parent.mkdir(exist_ok=True)
        (photos / f"{number}.png").rename(target)
    write_table(photos, name)


def as_the_first_release_stored_it(run):
    stored = torch.load(run / "model.ckpt", weights_only=True)
    del stored["images"]
    torch.save(stored, run / "model.ckpt")


def scored(run, split="test"):
    return [row["image_id"] for row in json.loads((run / f"captions_{split}_captionrl_results.json").read_text())]


def reported(command, run, tmp_path):
    return command("report", run, "--json", "-o", tmp_path / "report.md").json["rows"][0]["scores"]


@pytest.mark.parametrize(
    ("name", "first_release"), [("sub/{}".format, False), ("x{}".format, False), ("sub/{}".format, True)]
)
def test_moved_images_keep_their_splits(command, run, photos, tmp_path, name, first_release):
    before, test_images = command("evaluate", run, "--json").json, scored(run)
    if first_release:
        as_the_first_release_stored_it(run)
    rename(photos, name)
    redrawn = PreparedData(DataSettings(str(photos)))
    assert [redrawn.images[i].id for i in redrawn.split("test")] != list(map(name, test_images))
    assert reported(command, run, tmp_path) == pytest.approx(before)
    assert command("evaluate", run, "--json").json == before
    assert scored(run) == list(map(name, test_images))


def test_a_first_release_run_is_not_scored_on_test_images_that_it_took_for_training_images(command, run, photos):
    trained = {image.id for image in PreparedData(DataSettings(str(photos))).images if image.split == "train"}
    as_the_first_release_stored_it(run)
    write_table(photos, split=lambda number: ["train", "val", "test"][number % 3])
    command("evaluate", run)
    assert set(scored(run)) == {f"{number}.png" for number in range(2, IMAGES, 3)} - trained != set()


def test_training_images_that_the_data_now_calls_test_are_left_out(command, keys, photos):
    write_table(photos, split=lambda number: "train" if number < 40 else "val" if number < 50 else "test")
    run = train("pretrain-xe", keys)[0].folder.path
    write_table(photos, split=lambda number: "test" if number % 10 == 0 or number > 57 else "train")
    assert "Left out 4 held-out images that the model trained on" in command("evaluate", run).err
    assert scored(run) == ["40.png", "50.png", "58.png", "59.png"]
    assert "trained on 40 of the images" in command("evaluate", run, split="all").err
    write_table(photos, split=lambda number: "test" if number < 5 else "train")
    assert "has no test image that" in command("evaluate", run).err


def test_an_ensemble_is_scored_on_what_none_of_its_models_trained_on(command, run, tmp_path):
    command("evaluate", run)
    stored = torch.load(run / "model.ckpt", weights_only=True)
    seen = stored["images"]
    seen |= {"train": torch.cat([seen["train"], seen["test"][:1]]), "test": seen["test"][1:]}
    torch.save(stored, tmp_path / "other.ckpt")
    command("evaluate", run, ensemble=tmp_path / "other.ckpt", output=tmp_path / "both.json")
    assert len(json.loads((tmp_path / "both.json").read_text())) == len(scored(run)) - 1


def test_copies_of_a_photo_share_a_split(photos):
    table = (photos / "captions.csv").read_text()
    for number in range(IMAGES):
        shutil.copy(photos / f"{number}.png", photos / f"copy of {number}.png")
        table += f"\ncopy of {number}.png,a shape"
    (photos / "captions.csv").write_text(table)
    splits = [image.split for image in PreparedData(DataSettings(str(photos))).images]
    assert splits[:IMAGES] == splits[IMAGES:] and set(splits) == {"train", "val", "test"}


def test_overlapping_splits_of_the_datas_own_are_counted_and_kept(command, keys, photos):
    write_table(photos, split=lambda number: "train" if number < 40 else "val" if number < 50 else "test")
    for number in (50, 51):
        shutil.copy(photos / f"{number - 50}.png", photos / f"{number}.png")
    overlap = "the train split has a copy of 2 test images"
    assert overlap in command("inspect", photos, "--json").json["notices"][0]
    run = train("pretrain-xe", keys)[0].folder.path
    assert overlap in command("evaluate", run).err and len(scored(run)) == 10


def test_a_report_decodes_replaced_images_again_and_no_others(command, run, photos, tmp_path):
    before = reported(command, run, tmp_path)
    assert "The captions are in" not in command("report", run, "-o", tmp_path / "report.md").err
    for shade, name in enumerate(scored(run)):
        Image.new("RGB", (64, 64), (shade, 0, 0)).save(photos / name)
    after = reported(command, run, tmp_path)
    assert after != before and after == pytest.approx(command("evaluate", run, "--json").json)


def test_no_output_takes_the_place_of_an_input(command, run, photos, tmp_path):
    (tmp_path / "link.csv").symlink_to(photos / "captions.csv")
    annotations = tmp_path / "other.json"
    annotations.write_text(json.dumps({f"photos/{number}.png": ["a shape"] for number in range(IMAGES)}))
    cases = {
        photos / "captions.csv": ("report", run, "-o", photos / "../photos/captions.csv"),
        tmp_path / "link.csv": ("report", run, "-o", tmp_path / "link.csv"),
        annotations: ("evaluate", run, f"data={annotations}", f"output={annotations}"),
        run / "result.json": ("evaluate", run, f"output={run / 'result.json'}"),
    }
    for path, arguments in cases.items():
        content = path.read_bytes()
        assert "is a file that this command reads" in command(*arguments).err
        assert path.read_bytes() == content


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-9000] + bytes(64) + data[-8936:]])
def test_a_damaged_model_is_named(command, run, keys, damage):
    model = run / "model.ckpt"
    model.write_bytes(damage(model.read_bytes()))
    for failed in (command("train", "pretrain-xe", **keys), command("evaluate", run), command("report", run)):
        assert failed.status == 1 and f"{model} is damaged" in failed.err


def test_a_relative_or_deleted_cache_stays_where_training_had_it(command, keys, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(project)
    run = train("pretrain-xe", keys | {"cache_dir": "cache"})[0].folder.path
    monkeypatch.chdir(tmp_path)
    assert "The features of" not in command("evaluate", run).err
    shutil.rmtree(project / "cache")
    assert f"in {project / 'cache'}" in command("evaluate", run).err
    assert not (tmp_path / "home").exists()
    shutil.rmtree(project)
    assert f"is not at {project / 'cache'}. Using ~/.cache/captionrl" in command("evaluate", run).err


def test_a_stage_does_not_go_on_from_a_model_that_trained_on_its_test_images(command, keys, run, photos):
    data = PreparedData(DataSettings(str(photos)))
    trained, tested = (data.images[data.split(split)[0]].path for split in ("train", "test"))
    trained.replace(tested)
    Image.new("RGB", (9, 9)).save(trained)
    assert "trained on 1 image that this data holds out" in command("train", "rl-scst", start_from=run, **keys).err


def test_training_says_why_cider_is_0(command, keys, photos):
    (photos / "captions.csv").write_text("image,caption\n" + "".join(f"{n}.png,a shape\n" for n in range(IMAGES)))
    assert command("train", "pretrain-xe", **keys).err.count("every image has the same references") == 1
