import pytest

from captionrl.errors import UserError

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
SPLITS = ["train", "val", "test"]


def places(dataset, root):
    return [(image.id, image.split, image.path.relative_to(root).as_posix()) for image in dataset.images]


def karpathy(names, **extra):
    sentences = [{"raw": "A dog."}]
    rows = zip(names, SPLITS, strict=True)
    return {"images": [{"filename": name, "split": split, "sentences": sentences, **extra} for name, split in rows]}


@pytest.mark.parametrize("start", ["", "Flickr8k_text", "Flickr8k_text/Flickr8k.token.txt"])
def test_flickr8k_as_its_archives_unpack(write, load, root, start):
    tokens = "".join(f"{name}#0\tA dog .\n" for name in [*NAMES, "unlisted.jpg", "gone.jpg.1"])
    write("Flickr8k_text/Flickr8k.token.txt", tokens)
    write("Flickr8k_text/Flickr8k.lemma.token.txt", tokens.replace("dog", "lemma"))
    write("Flickr8k_text/ExpertAnnotations.txt", "a.jpg\tb.jpg#0\t1\t1\t1\n")
    for name, split in zip(NAMES, ["train", "dev", "test"], strict=True):
        write(f"Flickr8k_text/Flickr_8k.{split}Images.txt", f"{name}\r\n")
        write(f"Flicker8k_Dataset/{name}")
        write(f"__MACOSX/Flicker8k_Dataset/{name}")
    dataset = load(start)
    assert places(dataset, root) == [(n, s, f"Flicker8k_Dataset/{n}") for n, s in zip(NAMES, SPLITS, strict=True)]
    assert dataset.images[0].captions == ["A dog ."]
    assert dataset.notices == ["Left out 2 images that no split lists: 'unlisted.jpg', 'gone.jpg.1'."]


def test_karpathy_archive_goes_by_the_images_that_are_there(write, load):
    write("dataset_coco.json", karpathy(["x.jpg", "y.jpg", "z.jpg"]))
    write("dataset_flickr30k.json", karpathy(NAMES))
    for name in NAMES:
        write(f"flickr30k-images/{name}")
    assert [image.id for image in load().images] == NAMES


def test_karpathy_coco_finds_the_images_of_2017(write, load, root):
    write("dataset_coco.json", karpathy([f"COCO_val2014_{n:012}.jpg" for n in (1, 2, 3)], filepath="val2014"))
    for n in (1, 2, 3):
        write(f"train2017/{n:012}.jpg")
    assert places(load(), root)[2] == (3, "test", "train2017/000000000003.jpg")


def test_coco_keeps_its_validation_images_and_takes_test_from_training(write, load):
    for split, ids in {"train": range(1, 9), "val": range(9, 12)}.items():
        images = [{"id": n, "file_name": write(f"{split}2017/{n:012}.jpg").name} for n in ids]
        annotations = [{"image_id": n, "caption": "A dog."} for n in ids]
        write(f"annotations/captions_{split}2017.json", {"images": images, "annotations": annotations})
        write(f"annotations/instances_{split}2017.json", "never opened")
    images = load().images
    assert [image.id for image in images if image.split == "val"] == [9, 10, 11]
    assert {image.split for image in images[:8]} == {"train", "test"}
    assert len(load("annotations/captions_train2017.json").images) == 8


def test_hugging_face_folders_that_repeat_names(write, load, root):
    for folder in ("train", "validation", "test"):
        write(f"{folder}/metadata.jsonl", {"file_name": "1.jpg", "text": folder})
        write(f"{folder}/1.jpg")
    assert places(load(), root) == [
        ("test/1.jpg", "test", "test/1.jpg"),
        ("train/1.jpg", "train", "train/1.jpg"),
        ("validation/1.jpg", "val", "validation/1.jpg"),
    ]
    (root / "test/1.jpg").unlink()
    with pytest.raises(UserError, match="no file for 1 validation or test image"):
        load()


def test_text_file_beside_each_image(write, load):
    for image, text in {"train.JPG": "train.txt", "b.png": "b.png.txt", "sub/c.webp": "sub/c.TXT"}.items():
        write(image)
        write(text, "\ufeffFirst, with a comma\r\n\r\nsecond\r\n")
    write("bare.jpg")
    write("orphan.txt", "A dog")
    dataset = load()
    assert [image.id for image in dataset.images] == ["b.png", "train.JPG", "sub/c.webp"]
    assert all(image.captions == ["First, with a comma", "second"] for image in dataset.images)
    assert "'orphan.txt'" in dataset.notices[0] and "'bare.jpg'" in dataset.notices[1]


def test_files_of_other_kinds_are_passed_over(write, write_table, load):
    write_table(NAMES, SPLITS)
    write("labels.csv", "image,label\na.jpg,dog\n")
    write("settings.json", {"name": "pets"})
    write("notes.txt", "Taken in May.")
    assert load().images[0].captions == ["about a.jpg"]


def test_two_candidates_are_not_guessed_between(write_table, load):
    write_table(NAMES, SPLITS)
    write_table(NAMES, SPLITS, file="captions_old.csv")
    with pytest.raises(UserError, match=r"more than one file .*'captions_old\.csv'"):
        load()
    assert len(load("captions.csv").images) == 3


def test_a_faulty_split_file_is_not_passed_over(write, write_table, load):
    write_table(NAMES, file="train.csv")
    write("test.csv", "image,captoin\nd.jpg,A dog\n")
    with pytest.raises(UserError, match=r"test\.csv, line 1"):
        load()


def test_an_image_in_two_split_files(write_table, load):
    write_table(NAMES, file="train.csv")
    write_table(["a.jpg"], file="test.csv")
    with pytest.raises(UserError, match=r"'a\.jpg' is also in test\.csv"):
        load()


@pytest.mark.parametrize("written", ["C:\\Users\\ann\\pics\\{}.jpg", "images/{}.JPG", "old/{}.jpg", "{}"])
def test_images_are_found_however_their_path_is_written(write, load, root, written):
    rows = [f"{written.format(name[0])},A dog,{split}\n" for name, split in zip(NAMES, SPLITS, strict=True)]
    write("captions.csv", "image,caption,split\n" + "".join(rows))
    files = [write(f"images/{name}") for name in NAMES]
    assert [image.path for image in load().images] == files


def test_namesakes_are_not_guessed_between(write, write_table, load):
    write_table(NAMES, SPLITS)
    write("images/images/a.jpg")
    assert load().images[0].path.parent.parent.name == "data"
    write("masks/a.jpg")
    with pytest.raises(UserError, match=r"'a\.jpg' could be .*images/a\.jpg or .*masks/a\.jpg"):
        load()


def test_a_missing_image_does_not_get_a_namesake(write, write_table, load):
    write_table([f"cats/{name}" for name in NAMES], SPLITS, absent=["cats/c.jpg"], folder=".")
    write("dogs/c.jpg")
    with pytest.raises(UserError, match=r"1 validation or test image: 'cats/c\.jpg'"):
        load()


def test_a_few_training_images_may_be_missing_but_not_many(write_table, load, root):
    write_table([f"{n}.jpg" for n in range(22)], ["train"] * 20 + ["val", "test"], absent=["0.jpg", "1.jpg"])
    dataset = load()
    assert len(dataset.images) == 20
    assert dataset.notices == ["Left out 2 images with no file: '0.jpg', '1.jpg'."]
    (root / "images/2.jpg").unlink()
    with pytest.raises(UserError, match="no file for 3 images"):
        load()


def test_wrong_paths(load):
    with pytest.raises(UserError, match="found no captions here"):
        load()
    with pytest.raises(UserError, match="no such file or folder"):
        load("nothing")
