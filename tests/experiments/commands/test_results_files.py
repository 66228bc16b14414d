"""Results for a test server, and scoring the results of data whose splits were drawn."""

import json
import shutil

import pytest
from PIL import Image

from captionrl import Captioner
from datamodules.sources.image_lists import listed_images
from datamodules.sources.scenes import write_scenes
from experiments import evaluate, train

NAMES = {7: "COCO_test2014_000000000007.png", 3: "COCO_test2014_000000000003.png"}


@pytest.fixture
def coco(tmp_path, monkeypatch):
    root = tmp_path / "coco"
    for folder in ("annotations", "test2014"):
        (root / folder).mkdir(parents=True)
    for name, scene in zip(NAMES.values(), sorted(write_scenes(tmp_path, 8).rglob("*.png")), strict=False):
        shutil.copy(scene, root / "test2014" / name)
    images = [{"license": 1, "file_name": name, "coco_url": "x", "id": number} for number, name in NAMES.items()]
    (root / "annotations/image_info_test2014.json").write_text(json.dumps({"info": {}, "images": images}))
    monkeypatch.chdir(tmp_path)
    return root


def test_a_list_gives_the_file_that_the_server_asks_for(coco, mlpr_run, command, tmp_path):
    captions = Captioner.load(mlpr_run).caption([coco / "test2014" / name for name in NAMES.values()])
    expected = [{"image_id": number, "caption": text} for number, text in zip(NAMES, captions, strict=True)]
    listing = coco / "annotations/image_info_test2014.json"
    assert command("caption", mlpr_run, listing).status == 0
    assert json.loads((tmp_path / "captions_test2014_captionrl_results.json").read_text()) == expected
    assert "There already is" in command("caption", mlpr_run, listing).err

    (tmp_path / "lists").mkdir()
    (names := tmp_path / "lists/names.txt").write_text("\r\n".join(NAMES.values()) + "\r\n\r\n", "utf-8-sig")
    assert "found no file for 2 images" in command("caption", mlpr_run, names).err
    assert command("caption", mlpr_run, names, coco / "test2014", "-o", "mine.json").status == 0
    assert json.loads((tmp_path / "mine.json").read_text()) == expected


def test_one_damaged_image_does_not_lose_the_others(coco, mlpr_run, command, tmp_path):
    (coco / "test2014" / NAMES[7]).write_bytes(b"x")
    done = command("caption", mlpr_run, coco / "annotations/image_info_test2014.json", "-o", "out.json")
    assert done.status and NAMES[7] in done.err
    assert [bool(row["caption"]) for row in json.loads((tmp_path / "out.json").read_text())] == [False, True]


@pytest.mark.parametrize("different", [30, 9])
def test_score_takes_what_evaluate_wrote_for_data_without_splits(different, tiny, command, tmp_path):
    (data := tmp_path / "photos").mkdir()
    for number in range(30):
        Image.new("RGB", (20, 20), (8 * (number % different), 0, 0)).save(data / f"{number}.png")
        (data / f"{number}.txt").write_text(f"a square of shade {number % 4}")
    run = train("pretrain-xe", tiny | {"data": data, "encoder": "patches", "trainer.max_steps": 2})
    results = tmp_path / "results.json"
    for split in ("val", "test"):
        expected = evaluate(run, {"split": split, "output": results})
        done = command("score", results, data, "--json")
        assert done.json["ROUGE-L"] == pytest.approx(expected["ROUGE-L"]) and f"Using the {split}" in done.err
    results.write_text(json.dumps(json.loads(results.read_text())[1:]))
    assert "no prediction for" in command("score", results, data).err


@pytest.mark.parametrize(("row", "image_id"), [({"id": "a3f"}, "a3f"), ({"img_id": 7, "id": 0}, 7), ({}, "a3f.jpg")])
def test_a_lists_own_ids_are_kept(row, image_id, tmp_path):
    (tmp_path / "a3f.jpg").touch()
    (tmp_path / "list.json").write_text(json.dumps([{"file_name": "a3f.jpg", **row}]))
    assert listed_images(tmp_path / "list.json", None) == {image_id: tmp_path / "a3f.jpg"}


def test_scoring_against_a_folder_named_coco_downloads_nothing(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datamodules.sources.dataset.fetch_dataset", lambda *_, **__: pytest.fail("a download"))
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/captions.csv").write_text("image,caption\n" + "".join(f"{n}.jpg,a dog\n" for n in range(9)))
    (tmp_path / "results.json").write_text('[{"image_id": "1.jpg", "caption": "a dog"}]')
    assert "no prediction for" in command("score", "results.json", "coco").err
