"""Scoring result files: matching images, choosing splits, comparing and exporting."""

import csv
import json

import pytest

from captionrl.errors import UserError
from captionrl.metrics import score_captions
from experiments.scoring import score_files, write_per_image

IMAGES = {
    42: ("test", "A dog runs on the grass."),
    43: ("test", "Two cats sleep on a bed."),
    44: ("test", "A man rides a horse."),
    45: ("val", "A red bus."),
    46: ("train", "A blue car."),
}
CAPTIONS = ["a dog runs on grass", "two cats on a bed", "a man on a horse"]
EXPECTED = score_captions(CAPTIONS, [[IMAGES[image][1]] for image in (42, 43, 44)])


@pytest.fixture
def write(tmp_path):
    def write_file(name, value):
        (tmp_path / name).write_text(json.dumps(value))
        return tmp_path / name

    return write_file


@pytest.fixture
def references(write):
    images = [
        {"filename": f"COCO_val2014_{image:012}.jpg", "cocoid": image, "split": split, "sentences": [{"raw": text}]}
        for image, (split, text) in IMAGES.items()
    ]
    return write("dataset_coco.json", {"images": images})


def results(images, captions=CAPTIONS * 2, key="image_id"):
    return [{key: image, "caption": caption} for image, caption in zip(images, captions, strict=False)]


@pytest.mark.parametrize(
    "entries",
    [
        results([42, 43, 44])[::-1],
        results(["42", 43.0, "000000000044"]),
        results([f"C:\\photos\\COCO_val2014_{image:012}.jpg" for image in (42, 43, 44)], key="image"),
    ],
    ids=["numbers", "other spellings", "files"],
)
def test_predictions_for_one_split_are_scored_against_it(entries, write, references):
    scores = score_files(write("results.json", entries), references)
    assert scores.to_json() == {**EXPECTED.corpus, "images": 3}
    assert scores.per_image[43]["CIDEr"] == EXPECTED.per_image["CIDEr"][1]
    assert scores.notes == ["Using the test references: 3 of 5 images."]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([42, 43], {}, "no prediction for 1 of 3 images: '44'"),
        ([42, 43, 44, "42"], {}, "1 image with more than one prediction: '42'"),
        ([42, 43, 44, 99], {}, "1 image not in the references.*'99'"),
        ([42, 43, 44], {"split": "val"}, "no prediction for 1 of 1 image: '45'"),
        ([42, 43, 44], {"split": "val", "subset": True}, "None of the predictions"),
        ([42, 43, 44], {"split": "tset"}, "Did you mean 'test'"),
    ],
)
def test_faulty_images_are_named(images, options, message, write, references):
    with pytest.raises(UserError, match=message):
        score_files(write("results.json", results(images)), references, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "no list of predictions"),
        ('[{"id": 42, "text": "a dog"}]', "entry 1: found"),
        ('[{"image_id": 42, "caption": null}]', "must be text, not None"),
        ('[{"image_id": true, "caption": "a dog"}]', "not by True"),
        ('[{"image": "a.jpg", "caption": ["a dog"]}]', "predictions before the references"),
        (json.dumps(results([42], ["a " * 6000])), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_faulty_files_are_explained(content, message, tmp_path, references):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(UserError, match=message):
        score_files(tmp_path / "results.json", references)


def test_what_split_and_subset_leave_out_is_reported(write, references):
    scores = score_files(write("results.json", results([42, 43, 45])), references, split="test", subset=True)
    assert list(scores.per_image) == [42, 43]
    assert scores.notes[1:] == ["Left out 1 prediction for other splits.", "Left out 1 image with no prediction: '44'."]


def test_files_are_matched_by_stem_or_by_enough_of_their_path(write):
    names = ["a/1.jpg", "b/1.jpg", "b/77.jpg"]
    references = write("captions.json", results(names, key="image"))
    scores = score_files(write("results.json", results(["/data/a/1.jpg", "b/1.jpg", 77])), references)
    assert scores.captions == dict(zip(names, CAPTIONS, strict=True))
    with pytest.raises(UserError, match="fits more than one reference"):
        score_files(write("results.json", results(["1.jpg"])), references)


def test_comparing_two_files(write, references):
    first, second = write("a.json", results([42, 43, 44])), write("b.json", results([44, 43, 42], ["a bird"] * 3))
    printed = json.loads(json.dumps(score_files(first, references, against=second).to_json()))
    assert printed["comparison"]["CIDEr"]["difference"] == pytest.approx(printed["CIDEr"] - printed["against"]["CIDEr"])
    assert printed["comparison"]["CIDEr"]["low"] > 0
    with pytest.raises(UserError, match=r"c\.json: no prediction for 1 of 3"):
        score_files(first, references, against=write("c.json", results([42, 43])))


def test_per_image_files_keep_text_as_text(write, references, tmp_path):
    captions = ["=1+1", 'un "café",\nnoir', "a man rides a horse"]
    scores = score_files(write("results.json", results([42, 43, 44], captions)), references, "rouge")
    write_per_image(scores, tmp_path / "out.csv")
    write_per_image(scores, tmp_path / "out.json")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["image_id", "caption", "ROUGE-L"],
            ["42", "'=1+1", "0.0"],
            ["43", captions[1], "0.0"],
            ["44", captions[2], "1.0"],
        ]
    assert json.loads((tmp_path / "out.json").read_text())[0] == {"image_id": 42, "caption": "=1+1", "ROUGE-L": 0}
    with pytest.raises(UserError, match="directory"):
        write_per_image(scores, tmp_path)
