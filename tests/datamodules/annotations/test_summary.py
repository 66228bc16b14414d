import json
import subprocess
import sys

import pytest

from captionrl.errors import UserError
from datamodules.sources.summary import summarise


def test_an_annotation_file_without_its_images(write, tmp_path):
    file = write("c.csv", "image,caption,split\na.jpg,one,train\na.jpg,1 2 3 4 5,train\nb.jpg,a b,val\nc.jpg,a b,test")
    summary = json.loads(json.dumps(summarise(str(file), tmp_path)))
    assert (summary["format"], summary["images"], summary["captions"]) == ("CSV", 3, 4)
    assert summary["splits"] == {"train": 1, "val": 1, "test": 1}
    assert summary["caption_words"] == {"min": 1, "median": 2, "mean": 2.5, "max": 5}
    assert (summary["missing_images"], summary["missing_examples"]) == (3, ["a.jpg", "b.jpg", "c.jpg"])
    assert "found no file for 3 images" in summary["problems"][0]


def test_counts_are_those_that_training_gets(write_table, load, root, tmp_path):
    write_table([f"{n}.jpg" for n in range(40)], absent=["7.jpg"])
    summary, dataset = summarise(str(root), tmp_path), load()
    assert (summary["images"], summary["notices"], summary["problems"]) == (39, dataset.notices, [])
    assert summary["splits"]["val"] == sum(image.split == "val" for image in dataset.images)


def test_a_named_data_set_is_not_downloaded(tmp_path):
    with pytest.raises(UserError, match="captionrl prepare data=coco"):
        summarise("coco", tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_the_scenes_by_name(tmp_path):
    summary = summarise("scenes", tmp_path)
    assert (summary["splits"], summary["problems"]) == ({"train": 750, "val": 125, "test": 125}, [])


def test_reading_data_does_not_import_torch():
    code = "import sys, datamodules.sources.summary; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
