"""Scoring result files: matching images, choosing splits, comparing and exporting."""

import csv
import json
import subprocess
import sys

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
        ('[{"id": 42, "label": "a dog"}]', "entry 1: found"),
        ('[{"image_id": 42, "caption": null}]', "must be text, not None"),
        ('[{"id": 42, "pred": "a", "prediction": "b"}]', "'pred', 'prediction' could each"),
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


@pytest.mark.parametrize(
    "content",
    [
        [{"image_name": 42 + n, "prediction": text} for n, text in enumerate(CAPTIONS)],
        [{"ID": 42 + n, "generated_caption": text, "caption": "by a person"} for n, text in enumerate(CAPTIONS)],
        [entry | {"pred": 0.9, "candidates": ["x"], "captions": ["y"]} for entry in results([42, 43, 44])],
        {"results": [{"img_id": 42 + n, "output": text} for n, text in enumerate(CAPTIONS)]},
        {42 + n: text for n, text in enumerate(CAPTIONS)},
        {42 + n: [{"caption": text}] for n, text in enumerate(CAPTIONS)},
        results([42, 43, 44], [f"startseq {text} endseq" for text in CAPTIONS]),
        results([42, 43, 44], [f"start {text} end" for text in CAPTIONS]),
    ],
)
def test_other_layouts_of_results(content, write, references):
    assert score_files(write("results.json", content), references).corpus == EXPECTED.corpus


def test_results_as_json_lines(tmp_path, references):
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, results([42, 43, 44]))))
    assert score_files(tmp_path / "results.jsonl", references).corpus == EXPECTED.corpus


@pytest.mark.parametrize("ids", [["x-1", "x-2", "x-3"], [10**20, 10**20 + 1, 10**20 + 2], ["007", "008", "009"]])
def test_predictions_may_use_any_id_that_the_references_give(ids, write):
    pairs = [(image, f"{n}.png", IMAGES[42 + n][1]) for n, image in enumerate(ids)]
    coco = {
        "images": [{"id": image, "file_name": file} for image, file, _ in pairs],
        "annotations": [{"image_id": image, "caption": text} for image, _, text in pairs],
    }
    rows = [{"image_id": image, "file_name": file, "caption": text} for image, file, text in pairs]
    keyed = {image: {"file_name": file, "caption": text} for image, file, text in pairs}
    for layout in (coco, rows, keyed):
        for names in (ids, ["0.png", "1.png", "2.png"]):
            assert score_files(write("a.json", results(names)), write("b.json", layout)).corpus == EXPECTED.corpus


def test_a_row_number_is_not_an_images_id(write):
    rows = [{"id": n, "image": f"{name}.jpg", "caption": "A dog"} for n, name in enumerate("abc")]
    with pytest.raises(UserError, match="3 images not in the references"):
        score_files(write("a.json", results([0, 1, 2])), write("b.json", rows), subset=True)


def test_subset_leaves_out_predictions_without_references(write, references):
    predictions = write("results.json", results([42, 43, 44, 99]))
    with pytest.raises(UserError, match="add --subset"):
        score_files(predictions, references)
    scores = score_files(predictions, references, subset=True, against=predictions)
    assert scores.corpus == scores.against == EXPECTED.corpus
    assert scores.notes[0] == "Left out 1 prediction with no references: '99'."


def test_what_the_readers_changed_is_reported(write):
    references = write("b.json", results([1, 2], ["<s> a dog </s>", "a cat"]))
    (note,) = score_files(write("a.json", results([1, 2])), references).notes
    assert note == "Removed start and end markers from 1 caption in b.json, first at entry 1."


def test_file_names_match_in_either_unicode_form(write):
    references = write("b.json", {"cafe\u0301.jpg": "a cup", "b.jpg": "a cat"})
    assert len(score_files(write("a.json", results(["caf\xe9.jpg", "b.jpg"])), references).captions) == 2


def test_predictions_are_never_the_references(write, tmp_path):
    first, second = (write(name, results(["a.jpg", "b.jpg"], key="image")) for name in ("a.json", "b.json"))
    with pytest.raises(UserError, match="found no captions here"):
        score_files(first, tmp_path, against=second)
    with pytest.raises(UserError, match="both predictions and references"):
        score_files(first, second, against=second)


@pytest.mark.parametrize("name", ["one.json", "two.json", "a.txt", "a.jpg", "test.txt", "link.csv"])
def test_per_image_never_overwrites_what_was_read(name, write, tmp_path):
    for file, text in {"a.jpg": "", "a.txt": "A dog", "b.jpg": "", "b.txt": "A cat", "test.txt": "a.jpg"}.items():
        (tmp_path / file).write_text(text)
    (tmp_path / "link.csv").symlink_to(tmp_path / "b.txt")
    first, second = (write(file, results(["a.jpg"])) for file in ("one.json", "two.json"))
    before = (tmp_path / name).read_bytes()
    with pytest.raises(UserError, match="Name another file with --per-image"):
        write_per_image(score_files(first, tmp_path, against=second), tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def test_per_image_keeps_the_annotations_and_replaces_its_own_file(write, references, tmp_path):
    predictions = write("results.json", results([42, 43, 44]))
    for _ in range(2):
        write_per_image(scores := score_files(predictions, tmp_path), tmp_path / "each.csv")
    with pytest.raises(UserError, match="a file that this command reads"):
        write_per_image(scores, references)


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


def test_the_score_command_does_not_wait_for_torch(tmp_path):
    (tmp_path / "references.json").write_text('{"1.jpg": ["a dog runs"], "2.jpg": ["a cat sits"]}')
    (tmp_path / "results.json").write_text('{"1.jpg": "a dog", "2.jpg": "a cat"}')
    command = [sys.executable, "-X", "importtime", "-c", "from experiments.cli import main; main()", "score"]
    files = [tmp_path / "results.json", tmp_path / "references.json", "--against", tmp_path / "results.json"]
    imported = subprocess.run([*command, *files], capture_output=True, text=True, check=True).stderr.split()
    assert "numpy" in imported and "torch" not in imported
