import base64

import numpy as np
import pytest

from captionrl.errors import UserError
from datamodules.features import ready_features
from datamodules.features.ready_features import read_features
from datamodules.records import ImageRecord

IDS = (1, 2, 3)


def array_of(image_id):
    return np.arange((image_id + 1) * 8, dtype=np.float32).reshape(-1, 8) * image_id


def table_row(image_id, wrapper="{}"):
    array = array_of(image_id)
    boxes = np.zeros((len(array), 4), np.float32)
    encoded = [wrapper.format(base64.b64encode(values.tobytes()).decode()) for values in (boxes, array)]
    return "\t".join([str(image_id), "640", "480", str(len(array)), *encoded]) + "\r\n"


def assert_right_features(dataset):
    assert dataset.ready_features
    read = {record.id: array.tolist() for record, array in read_features(dataset.images)}
    assert read == {n: array_of(n).tolist() for n in IDS}


def read_one(path):
    return next(read_features([ImageRecord(1, path, [], "train")]))[1]


@pytest.fixture(autouse=True)
def captions(write):
    write("captions.json", [{"image": f"val2014/COCO_val2014_{n:012}.jpg", "caption": "A dog."} for n in IDS])


@pytest.mark.parametrize("wrapper", ["{}", "b'{}'"])
def test_bottom_up_tables(write, load, wrapper):
    write("trainval/genome.tsv.0", table_row(9, wrapper) + table_row(3, wrapper) + table_row(1, wrapper))
    write("genome_val.tsv", "image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\n" + table_row(2, wrapper))
    assert_right_features(load())


def test_a_changed_table_is_indexed_again(write, load):
    table = write("features.tsv", table_row(1))
    with pytest.raises(UserError, match="no features for 2 images"):
        load()
    write("features.tsv", "".join(map(table_row, IDS)))
    assert_right_features(load(features=table))


def test_a_row_that_is_cut_short(write, load):
    write("features.tsv", "".join(map(table_row, IDS))[:-9])
    with pytest.raises(UserError, match=r"features\.tsv, line 3: the row is cut short"):
        list(read_features(load().images))


@pytest.mark.parametrize("name", ["{}", "COCO_val2014_{:012}", "COCO_val2014_{:012}.jpg"])
def test_one_file_for_each_image(root, load, name):
    for folder in ("att", "box"):
        (root / folder).mkdir()
    for n in IDS:
        np.savez(root / "att" / f"{name.format(n)}.npz", feat=array_of(n), boxes=np.zeros(4))
    assert_right_features(load())
    np.save(root / "box/1.npy", np.zeros(4))
    with pytest.raises(UserError, match="Name the right folder or file with features="):
        load()
    assert_right_features(load(features=root / "att"))


def test_vectors_and_grids_become_regions(root):
    grid = np.arange(32).reshape(2, 2, 8)
    for saved, expected in [(grid[0, 0], grid[0, :1]), (grid, grid), (grid.transpose(2, 0, 1)[None], grid)]:
        np.save(root / "1.npy", saved)
        assert read_one(root / "1.npy").tolist() == expected.reshape(-1, 8).tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{"a": 1}])}, "pickled objects"),
        ({"x": np.array([1.0, np.nan])}, "NaN"),
        ({"x": np.zeros((0, 8))}, r"shape \(0, 8\)"),
        ({"a": np.ones(2), "b": np.ones(2)}, "cannot tell which"),
        ({"x": np.zeros(10_000)}, "unpacked, the file is over the limit"),
    ],
)
def test_bad_arrays(root, monkeypatch, arrays, message):
    monkeypatch.setattr(ready_features, "MAX_FEATURE_BYTES", 5000)
    np.savez_compressed(root / "1.npz", **arrays)
    with pytest.raises(UserError, match=rf"1\.npz: .*{message}"):
        read_one(root / "1.npz")


def test_widths_must_agree(root, load):
    for n in IDS:
        np.save(root / f"{n}.npy", np.ones(n))
    with pytest.raises(UserError, match=r"2\.npy: these features have 2 channels, but others have 1"):
        list(read_features(load().images))


def test_features_go_by_id_or_by_name_whichever_fits(write, load):
    def annotate(ids):
        images = [{"id": image_id, "file_name": f"{n}.jpg"} for image_id, n in zip(ids, IDS, strict=True)]
        write("captions.json", {"images": images, "annotations": [{"image_id": n, "caption": "x"} for n in ids]})

    write("features.tsv", "".join(map(table_row, IDS)))
    annotate([0, 1, 2])
    assert {r.id: len(array) for r, array in read_features(load().images)} == {"1.jpg": 2, "2.jpg": 3, "3.jpg": 4}
    annotate([3, 1, 2])
    with pytest.raises(UserError, match="fit both"):
        load()
