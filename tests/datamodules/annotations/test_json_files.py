import gc

import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_references


def read(path):
    return [(record.id, record.split, record.captions) for record in read_references(path)]


def test_karpathy_restval_trains_and_keeps_every_caption(write):
    sentences = [{"raw": f"Dog {n}.", "tokens": ["dog", str(n)]} for n in range(7)]
    images = [
        {"filepath": "val2014", "filename": "x.jpg", "cocoid": 42, "split": "restval", "sentences": sentences},
        {"filename": "123.jpg", "imgid": 1, "split": "test", "sentences": [{"tokens": ["a", "cat"]}]},
    ]
    assert read(write("dataset.json", {"images": images})) == [
        (42, "train", [f"Dog {n}." for n in range(7)]),
        ("123.jpg", "test", ["a cat"]),
    ]


@pytest.mark.parametrize("spelling", [7, "7", 7.0])
def test_coco_ids_match_in_any_spelling(write, spelling):
    document = {"images": [{"id": 7.0, "file_name": "a.jpg"}], "annotations": [{"image_id": spelling, "caption": "x"}]}
    assert read(write("captions_val2017.json", document)) == [(7, "val", ["x"])]


def test_coco_references_without_file_names(write):
    document = {"images": [{"id": 7}], "annotations": [{"image_id": 7, "caption": "x", "id": 0}]}
    assert read(write("gt.json", document)) == [(7, "", ["x"])]


def test_blip_takes_ids_from_names_and_no_split_from_coco_folders(write):
    rows = [
        {"image": "val2014/COCO_val2014_000000000042.jpg", "caption": "x", "image_id": "coco_42"},
        {"image": "val2014/COCO_val2014_000000000042.jpg", "caption": "y", "image_id": "coco_42"},
        {"image": "train2014/COCO_train2014_000000000043.jpg", "caption": ["z", None]},
    ]
    assert read(write("references.json", rows)) == [(42, "", ["x", "y"]), (43, "", ["z"])]


@pytest.mark.parametrize(
    "text",
    [
        '{"file_name": "a.jpg", "text": "一只狗"}',
        '\ufeff{"Image": "a.jpg", "Caption": ["一只狗"]}\r\n\r\n{"image": "a.jpg", "caption": NaN}\r\n',
        '[{"image": "a.jpg", "captions": [{"caption": "一只狗"}]}]',
        '{"data": [{"image": "a.jpg", "caption": "一只狗"}]}',
        '{"a.jpg": ["一只狗"]}',
    ],
)
def test_other_layouts(write, text):
    assert read(write("metadata.jsonl", text)) == [("a.jpg", "", ["一只狗"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"image": "a.jpg", "caption": "x"}\n\n{"image": "b.jpg", "capt', "line 3: this is not valid JSON"),
        ('{"image": "a.jpg", "caption": "x"}\n\n{"image": "b.jpg"}', "line 3: expected the keys"),
        ([{"image": "a.jpg", "caption": 3}], "entry 1: a caption must be text"),
        ([{"image": True, "caption": "x"}], "entry 1: an image must be named"),
        ({"images": [{"id": 1}], "annotations": [{"image_id": 2, "caption": "x"}]}, "annotation 1: the image id 2"),
        ({"annotations": [{"image_id": 1, "bbox": []}]}, "Use COCO's captions file"),
        ({"images": [{"filename": "a.jpg", "sentences": []}, {"filename": "b.jpg"}]}, "image 2: .* 'sentences'"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("", "empty"),
    ],
)
def test_errors_name_the_place(write, content, message):
    with pytest.raises(UserError, match=rf"c\.json.*{message}"):
        read_references(write("c.json", content))
    assert gc.isenabled()
