from collections import Counter

import pytest

from captionrl.errors import UserError


def names(number):
    return [f"{n}.jpg" for n in range(number)]


def splits(dataset):
    return {image.id: image.split for image in dataset.images}


def test_seeded_split_stays_put_when_images_are_added_or_reordered(write_table, load):
    write_table(names(100))
    before = splits(load())
    write_table(names(600)[::-1])
    after = splits(load())
    assert before.items() <= after.items()
    assert Counter(after.values()) == pytest.approx({"train": 480, "val": 60, "test": 60}, abs=20)


@pytest.mark.parametrize("number", range(3, 13))
def test_tiny_data_fills_every_split(write_table, load, number):
    write_table(names(number))
    sizes = Counter(splits(load()).values())
    assert min(sizes["train"], sizes["val"], sizes["test"]) >= (2 if number >= 6 else 1)


def test_two_images_are_too_few(write_table, load):
    write_table(names(2))
    with pytest.raises(UserError, match="2 images cannot fill"):
        load()


@pytest.mark.parametrize(("given", "lacking"), [("test", "val"), ("val", "test")])
def test_a_lacking_split_comes_from_the_training_images(write_table, load, given, lacking):
    write_table(names(30), [given] * 10 + ["train"] * 20)
    dataset = load()
    assert {image.split for image in dataset.images[:10]} == {given}
    assert {image.split for image in dataset.images[10:]} == {"train", lacking}
    assert "of 20 images, held out" in dataset.notices[0]


def test_test_images_are_never_trained_on(write_table, load):
    write_table(names(10), file="test.csv")
    with pytest.raises(UserError, match="none to train on"):
        load()


def test_folders_of_images_give_the_splits(write, load):
    write("captions.csv", "image,caption\na.jpg,x\nb.jpg,y\nc.jpg,z\n")
    for name in ("Train/a.jpg", "valid/b.jpg", "test/c.jpg"):
        write(name)
    assert splits(load()) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}


def test_lists_of_held_out_images_give_the_splits(write, write_table, load):
    write_table(names(3))
    write("val.txt", "1\n")
    write("test.txt", "images\\2.jpg\n")
    assert splits(load()) == {"0.jpg": "train", "1.jpg": "val", "2.jpg": "test"}
    write("test.txt", "2.jpg\n1.jpg\n")
    with pytest.raises(UserError, match=r"val\.txt, line 1: '1' is also in the test split"):
        load()
