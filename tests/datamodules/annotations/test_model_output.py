"""A search of a folder never takes a model's captions for people's."""

import json

import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_annotations

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
TABLE = "image,caption\n" + "".join(f"{name},By a person\n" for name in NAMES)


def rows(key, text="by a model", **more):
    return [{key: name, "caption": text, **more} for name in NAMES]


RESULTS = json.dumps(rows("image_id"), indent=1)
MODEL_TABLE = TABLE.replace("By a person", "by a model")
OUTPUTS = {
    "evaluate": {"captions.json": RESULTS},
    "evaluate, named as a split": {"test.json": RESULTS},
    "evaluate, named as COCO's file": {"captions_val2014.json": RESULTS},
    "another tool's results": {"mine.json": rows("image_id")},
    "another tool's table": {"predictions.csv": MODEL_TABLE},
    "caption --json --all": {"f.json": json.dumps(rows("image") * 2, indent=1)},
    "per-image JSON": {"f.json": rows("image_id", CIDEr=0.5)},
    "per-image CSV": {"metadata.csv": "\ufeffimage_id,caption,BLEU-1\na.jpg,by a model,0.5\n"},
    "report": {"report.csv": "row,seeds\nxe,3\n", "report.json": {"title": "xe", "split": "test", "images": 3}},
    "inspect --json": {"f.json": {"format": "CSV", "images": 3, "captions": 3}},
    "stage": {"runs/xe-1/run.json": {"format": 1}, "runs/xe-1/captions.csv": MODEL_TABLE},
    "copied results": {"xe-1/captions_test_captionrl_results.json": RESULTS},
    "study": {"runs/study/study.json": {"format": 1}, "runs/study/captions.csv": MODEL_TABLE},
    "wandb": {"wandb/run/files/captions.csv": MODEL_TABLE, "wandb/run/files/a.jpg": ""},
    "cache": {
        "cache/scenes/8-0123abcd/metadata.jsonl": {"file_name": "0.png", "caption": "drawn"},
        "cache/datasets/flickr8k/Flickr8k.token.txt": "x.jpg#0\tA dog",
        f"cache/digests/{'0' * 32}.json": {"a.jpg": [1, 2, "abc"]},
    },
}


@pytest.fixture(params=["text files", "table beside", "table below"])
def data(request, write):
    for name in NAMES:
        write(f"images/{name}")
        if request.param == "text files":
            write(f"images/{name}.txt", "By a person")
    if request.param != "text files":
        write("annotations.csv" if request.param == "table beside" else "my/own/notes/train.csv", TABLE)


def captions(dataset):
    return [image.captions for image in dataset.images]


@pytest.mark.parametrize("output", OUTPUTS)
def test_output_is_passed_over(data, write, load, output):
    for name, content in OUTPUTS[output].items():
        write(name, content)
    assert captions(load()) == [["By a person"]] * 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.tsv", "".join(f"{name}\tby a model\n" for name in NAMES)),
        ("test.json", rows("image")),
        ("f.csv", MODEL_TABLE),
    ],
    ids=["caption", "reformatted", "table"],
)
def test_what_may_be_output_is_named_and_not_chosen(data, write, root, name, content):
    write(name, content)
    with pytest.raises(UserError, match=f"could .*'{name}'"):
        read_annotations(root)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("key", ["image", "image_id"])
def test_a_list_of_ones_own_is_read_when_there_is_no_other(write, root, key, indent):
    write("mine.json", json.dumps(rows(key, "By a person"), indent=indent))
    write("more/broken.json", "{")
    write("classes.txt", "n01\tgreat white shark\n")
    assert [entry.captions for entry in read_annotations(root).entries] == [["By a person"]] * 3
    write("other.json", RESULTS)
    with pytest.raises(UserError, match=r"'mine\.json', 'other\.json'"):
        read_annotations(root)


@pytest.mark.parametrize(
    "files", [{"captions.csv": "image,captoin\na.jpg,A dog\n"}, {"ids.tsv": "a\tA dog\n"}, {"a.txt": "A dog"}]
)
def test_results_do_not_stand_in_for_faulty_or_few_captions(write, root, files):
    for name, content in {**files, **dict.fromkeys(NAMES, ""), "f.json": RESULTS}.items():
        write(name, content)
    with pytest.raises(UserError, match=r"could .*'f\.json'"):
        read_annotations(root)


def test_only_a_table_with_a_usual_name_wins_over_text_files(write, root):
    for name in NAMES:
        write(name)
        write(f"{name}.txt", "0 0.5 0.5 0.1 0.1")
    table = write("captions_blip.csv", TABLE)
    with pytest.raises(UserError, match=r"could be in 'captions_blip\.csv' or in the text files"):
        read_annotations(root)
    assert [table.rename(root / "captions.csv")] == read_annotations(root).files


def test_a_split_with_one_caption_each_is_no_result(write, root):
    write("train.json", rows("image_id") * 2)
    write("test.json", [{"image_id": "d.jpg", "caption": "A dog"}])
    assert {entry.split for entry in read_annotations(root).entries} == {"train", "test"}


def test_sources_are_all_files_that_were_read(write, root):
    write("a.jpg")
    sources = [write("a.txt", "A dog"), write("val.txt", "a.jpg\n")]
    write("f.json", RESULTS)
    read = read_annotations(root)
    assert (read.sources, read.files) == (sources, sources[1:])
    assert read.notices == ["Passed over what looks like a model's output: 'f.json'."]
