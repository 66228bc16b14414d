import pytest

from captionrl.errors import UserError
from datamodules.annotations import read_annotations

SPLITS = ["train", "val", "test"]
NONE = ["", "", ""]


@pytest.fixture(params=["csv", "list", "keyed", "karpathy", "coco images", "coco annotations"])
def splits(request, write):
    """The splits that are read when three images have these further columns."""

    def read(**columns):
        extra = [{title: values[n] for title, values in columns.items()} for n in range(3)]
        rows = [{"filename": f"{n}.jpg", "caption": "A dog", **extra[n]} for n in range(3)]
        on_images = request.param == "coco images"
        content = {
            "csv": "\n".join(",".join(map(str, row)) for row in [rows[0], *(row.values() for row in rows)]),
            "list": rows,
            "keyed": {row["filename"]: row for row in rows},
            "karpathy": {"images": [row | {"sentences": [{"raw": "A dog"}]} for row in rows]},
        }.get(request.param) or {
            "images": [{"id": n, **(extra[n] if on_images else {})} for n in range(3)],
            "annotations": [{"image_id": n, "caption": "A dog", **({} if on_images else extra[n])} for n in range(3)],
        }
        path = write("c.csv" if request.param == "csv" else "c.json", content)
        return [entry.split for entry in read_annotations(path).entries]

    return read


def test_values_decide_which_column_is_the_split(splits):
    for title in ("data_split", "split_name", "fold", "usage"):
        assert splits(**{title: ["Training set", "validate", "TEST"]}) == SPLITS
    assert splits(fold=[0, 1, 2], subset=["indoor", "outdoor", "indoor"]) == NONE
    assert splits(vehicle=["train", "train", "bus"], kind=["train"] * 3) == NONE
    assert splits(split=[0, 1, 2], set=SPLITS, phase=["train", "dev", "test"], status=["valid"] * 3) == SPLITS


def test_flags_give_the_split(splits):
    assert splits(is_train=[True, True, False]) == ["train", "train", "test"]
    assert splits(is_test=[0, 0.0, "1.0E+00"]) == ["train", "train", "test"]
    assert splits(isValid=["no", "yes", "no"], isTest=["no", "no", "yes"]) == SPLITS
    assert splits(split=SPLITS, is_train=[1, 0, 0]) == SPLITS
    assert splits(train=[1, 0, 0], bus=[0, 1, 1]) == NONE
    assert splits(is_valid=[1, 1, 1]) == NONE


def test_unclear_splits_are_errors(splits):
    for columns, message in [
        ({"split": SPLITS, "old": SPLITS[::-1]}, "'split' and 'old' give different splits"),
        ({"split": SPLITS, "is_test": [1, 0, 0]}, "'split' and 'is_test' give different splits"),
        ({"is_train": [1, 1, 0], "is_test": [0, 1, 1]}, "'is_train' and 'is_test' give different splits"),
        ({"usage": ["train", "tset", "test"]}, "the split is 'tset' in 'usage'"),
        ({"usage": ["train", "train", "eval"]}, "the split is 'eval' in 'usage'"),
        ({"data_split": ["train2017", "val2017", "val2017"]}, "the split is 'train2017'"),
        ({"partition": [0, 1, 2]}, "in 'partition'; write train, val or test"),
        ({"is_test": [0, 1, "maybe"]}, "'is_test' is 'maybe'; write true or false"),
        ({"is_valid": [0, 1, 0]}, "could mark validation images or usable rows"),
    ]:
        with pytest.raises(UserError, match=message):
            splits(**columns)


def test_one_split_for_a_whole_json_file(write):
    path = write("c.json", {"data_split": "test", "data": [{"image": "a.jpg", "caption": "A dog"}]})
    assert read_annotations(path).entries[0].split == "test"


def test_a_column_does_not_turn_a_test_file_into_training_data(write, root):
    write("train.csv", "image,caption\na.jpg,A dog\n")
    write("test.csv", "image,caption,origin\nb.jpg,A cat,val\nc.jpg,A cow,train\n")
    with pytest.raises(UserError, match=r"name says test, but a column puts 'c\.jpg' in the train split"):
        read_annotations(root)
