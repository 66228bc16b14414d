"""Tables without a header, tagged token files, and JSON that is no plain list of rows."""

import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_annotations


def read(path):
    return [(entry.name, entry.captions) for entry in read_annotations(path).entries]


@pytest.mark.parametrize(
    "line",
    ["{}\t{}", "{1}\t{0}", "{},{}", '"{1}";{0}', "{} {}", "{}|{}|train", "{}#enc#0 {}", "{}#0#en\t{}", "{}#zh-cn#3,{}"],
)
@pytest.mark.parametrize("names", [("a.jpg", "b.jpg"), ("SCAN_1", "SCAN_2")])
def test_tables_without_a_header(write, root, line, names):
    pairs = list(zip(names, ["A dog, running", "Two cats"], strict=True))
    path = write("data.txt", "\n".join(line.format(*pair) for pair in pairs))
    assert read(path) == read(root) == [(name, [caption]) for name, caption in pairs]


@pytest.mark.parametrize(
    "text", ["Hello, my friend\nYes, it is me", "scan\tWhat it shows\nS1\tA dog\nS2\tA cat", "S1\tdog\nS2\tcat"]
)
def test_what_is_no_table_of_captions(write, text):
    with pytest.raises(UserError, match="expected a header"):
        read(write("c.txt", text))


def test_a_title_above_a_table_without_a_header(write):
    assert read(write("c.tsv", "Our scans\t\n\nS1\tA dog\nS2\tA cat")) == [("S1", ["A dog"]), ("S2", ["A cat"])]


def test_lists_of_classes_do_not_compete_with_captions(write, root):
    write("classes.txt", "n01\tgreat white shark\nn02\ttiger shark\n")
    write("classes.json", {"n01": "great white shark"})
    write("more/captions.csv", "image,caption\na.jpg,A dog\n")
    assert read(root) == [("a.jpg", ["A dog"])]


def test_two_languages_are_not_mixed(write):
    with pytest.raises(UserError, match="line 2: found the tags '#enc' and '#zhc'"):
        read(write("c.txt", "a.jpg#enc#0 A dog\na.jpg#zhc#0 一只狗\n"))


@pytest.mark.parametrize(
    "document",
    [
        {"1": {"file_name": "a.jpg", "captions": ["x"]}, "2": {"file_name": "b.jpg", "captions": ["y"]}},
        {"first": {"image": "a.jpg", "text": "x"}, "second": {"image": "b.jpg", "text": "y"}},
        {"a.jpg": {"id": 5, "captions": ["x"]}, "b.jpg": {"id": 6, "captions": ["y"]}},
        {"image": ["a.jpg", "b.jpg"], "caption": ["x", "y"]},
        {"image": {"0": "a.jpg", "1": "b.jpg"}, "caption": {"0": "x", "1": "y"}},
        {"columns": ["image", "caption"], "index": [0, 1], "data": [["a.jpg", "x"], ["b.jpg", "y"]]},
        [{"image": {"path": "a.jpg"}, "text": "x"}, {"image": {"path": "b.jpg"}, "text": "y"}],
    ],
)
def test_json_layouts(write, document):
    assert read(write("c.json", document)) == [("a.jpg", ["x"]), ("b.jpg", ["y"])]


def test_a_list_for_each_split(write):
    document = {
        "info": {"year": 2020},
        "train": [{"id": "s0", "image_path": ["s0/0.png", "s0/1.png"], "report": "Clear lungs."}],
        "validate": [],
        "test": [{"id": "s1", "image_path": ["s1/0.png"], "report": "No change."}],
    }
    found = read_annotations(write("c.json", document))
    assert [(e.name, e.alias, e.split) for e in found.entries] == [
        ("s0/0.png", "s0", "train"),
        ("s1/0.png", "s1", "test"),
    ]
    assert found.notices == ["Used only the first image of 1 row with several in c.json, first at entry 1."]
    with pytest.raises(UserError, match="entry 3: the split is 'extra'"):
        read(write("c.json", document | {"extra": [{"image": "x.png", "report": "Unsure."}]}))
