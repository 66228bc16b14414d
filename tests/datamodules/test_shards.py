import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from captionrl.errors import UserError
from datamodules.annotations import read_references
from datamodules.shards import unpacking
from datamodules.sources.dataset import load_dataset
from experiments import train

SPLITS = {"train": range(6), "validation": range(6, 8), "test": range(8, 10)}
EXPECTED = [(number, split.removesuffix("idation")) for split, numbers in SPLITS.items() for number in numbers]


def png(number):
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16), (20 * number, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def captions(number):
    return [f"Photo {number}, café.", f"A red square {number}"]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)
    return path


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return path


def hub_image(number, path=None):
    return {"bytes": png(number), "path": path}


def chat(caption):
    return [{"role": "user", "content": "Describe it."}, {"role": "assistant", "content": caption}]


PARQUET_ROWS = {
    "a list of captions": lambda n: [{"image": hub_image(n, f"{n}.png"), "caption": captions(n)}],
    "numbered columns": lambda n: [{"image": hub_image(n), "caption_0": captions(n)[0], "caption_1": captions(n)[1]}],
    "a row for each caption": lambda n: [{"image": hub_image(n), "text": text} for text in captions(n)],
    "one name for all": lambda n: [{"image": hub_image(n, "image.png"), "text": text} for text in captions(n)],
    "plain bytes": lambda n: [{"jpg": png(n), "image_id": n, "sentences": [{"raw": text} for text in captions(n)]}],
    "a mask beside": lambda n: [{"mask": png(0), "image": png(n), "filename": f"{n}.png", "captions": captions(n)}],
    "chat": lambda n: [{"images": [hub_image(n)], "messages": chat(text)} for text in captions(n)],
}
TAR_FILES = {
    "text": lambda n: {f"{n}.png": png(n), f"{n}.txt": "\r\n".join(captions(n)).encode("utf-8-sig")},
    "json": lambda n: {f"a/{n}.json": json.dumps({"captions": captions(n), "key": n}).encode(), f"a/{n}.png": png(n)},
    "both, from a Mac": lambda n: {
        f"./._{n}.png": b"attributes",
        f"./{n}.png": png(n),
        f"./{n}.json": json.dumps({"caption": "old", "url": "x"}).encode(),
        f"./{n}.txt": "\n".join(captions(n)).encode(),
    },
    "names that lead outside": lambda n: {f"../{n}.png": png(n), f"../{n}.txt": "\n".join(captions(n)).encode()},
}


def parquet_data(folder, layout="a list of captions"):
    for split, numbers in SPLITS.items():
        rows = [row for number in numbers for row in PARQUET_ROWS[layout](number)]
        for index, part in enumerate(filter(None, (rows[:3], rows[3:]))):
            write_parquet(folder / f"data/{split}-0000{index}-of-00002.parquet", part)
    (folder / "dataset_infos.json").write_text('{"default": {"description": "Photos"}}')
    return folder


def assert_whole(dataset):
    found = {(image.path.read_bytes(), tuple(image.captions), image.split) for image in dataset.images}
    assert found == {(png(number), tuple(captions(number)), split) for number, split in EXPECTED}
    assert len({image.id for image in dataset.images}) == len(dataset.images) == len(EXPECTED)


@pytest.mark.parametrize("layout", PARQUET_ROWS)
def test_parquet_with_the_images_inside(layout, tmp_path):
    data = parquet_data(tmp_path / "set", layout)
    dataset = load_dataset(str(data), tmp_path / "cache")
    assert_whole(dataset)
    assert [image.id for image in read_references(data)] == [image.id for image in dataset.images]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("layout", TAR_FILES)
def test_webdataset(layout, suffix, tmp_path):
    for split, numbers in SPLITS.items():
        files = {name: contents for number in numbers for name, contents in TAR_FILES[layout](number).items()}
        write_tar(
            tmp_path / "set" / split / f"00000{suffix}", dict(sorted(files.items(), key=lambda file: file[0][-3:]))
        )
    assert_whole(load_dataset(str(tmp_path / "set"), tmp_path / "cache"))
    assert {path.name for path in tmp_path.iterdir()} == {"set", "cache"}
    assert not list((tmp_path / "cache").rglob("*.png"))


def test_a_table_of_names_finds_its_files_and_a_split_column_wins(tmp_path):
    for number, _ in EXPECTED:
        (tmp_path / f"{number}.png").write_bytes(png(number))
    rows = [{"file_name": f"{n}.png", "caption": captions(n), "split": split} for n, split in EXPECTED]
    write_parquet(tmp_path / "test/0000.parquet", rows)
    assert_whole(load_dataset(str(tmp_path), tmp_path / "cache"))


def test_each_shard_is_unpacked_once_however_many_ask_and_again_when_it_must(tmp_path, monkeypatch):
    data, read, plain = parquet_data(tmp_path / "set"), [], unpacking.read_samples
    monkeypatch.setattr(unpacking, "read_samples", lambda shard, keep: read.append(shard.name) or plain(shard, keep))
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: load_dataset(str(data), tmp_path / "cache"), range(3)))
    assert len(read) == len(set(read)) == 4
    datasets[0].images[0].path.unlink()
    assert_whole(load_dataset(str(data), tmp_path / "cache"))
    assert len(read) == 5
    write_parquet(data / "data/test-00000-of-00002.parquet", [{"image": hub_image(11), "caption": "New."}])
    assert load_dataset(str(data), tmp_path / "cache").images[0].captions == ["New."]


def test_a_text_table_wins_over_an_archive_and_predictions_do_not(tmp_path):
    write_tar(tmp_path / "backup.tar", TAR_FILES["text"](1))
    (tmp_path / "predictions.json").write_text('[{"image_id": "1.png", "caption": "a guess"}]')
    assert read_references(tmp_path)[0].captions == captions(1)
    (tmp_path / "captions.csv").write_text("image,caption\n1.png,From the table.")
    assert read_references(tmp_path)[0].captions == ["From the table."]


def test_an_image_without_a_caption_is_left_out(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"0.png": png(0)} | TAR_FILES["text"](1))
    write_parquet(tmp_path / "0.parquet", [{"url": "x", "key": "0", "caption": "from img2dataset"}])
    assert (
        [image.id for image in read_references(tmp_path)] == [image.id for image in read_references(shard)] == ["1.png"]
    )


def test_other_text_files_and_times_are_no_captions(tmp_path):
    assert read_references(write_tar(tmp_path / "0.tar", TAR_FILES["text"](1) | {"1.url.txt": b"x"}))[
        0
    ].captions == captions(1)
    table = pa.table({"image": [png(1)], "text": ["A dog."], "seen": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(table, tmp_path / "1.parquet")
    assert read_references(tmp_path / "1.parquet")[0].captions == ["A dog."]


def cut_short(path, size=560):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda at: cut_short(write_parquet(at / "0.parquet", PARQUET_ROWS["chat"](1))), "damaged or incomplete"),
        (lambda at: cut_short(write_tar(at / "0.tar", TAR_FILES["text"](1))), "damaged or incomplete"),
        (
            lambda at: cut_short(write_tar(at / "0.tar", TAR_FILES["text"](1) | {"2.png": png(2)}), 2048),
            "end is missing",
        ),
        (lambda at: cut_short(write_tar(at / "0.tar.gz", TAR_FILES["text"](1)), -4), "damaged or incomplete"),
        (lambda at: write_parquet(at / "0.parquet", [{"image": png(1), "label": 3}]), "expected a column 'caption'"),
        (lambda at: write_parquet(at / "0.parquet", [{"a": png(1), "b": png(2), "text": "x"}]), "could each hold"),
        (lambda at: write_parquet(at / "0.parquet", [{"image": png(1), "text": 7}]), "row 1: a caption must be text"),
        (lambda at: write_tar(at / "0.tar", {"1.png": png(1), "1.txt": b"caf\xe9"}), "cannot read '1.txt'"),
        (lambda at: write_tar(at / "0.tar", {"1.a.png": png(1), "1.b.png": png(2)}), "images of one sample"),
        (lambda at: [parquet_data(at / language) for language in ("de", "en")], "more than one folder"),
    ],
)
def test_a_bad_shard_is_named(write, message, tmp_path):
    write(tmp_path / "set")
    with pytest.raises(UserError, match=message):
        load_dataset(str(tmp_path / "set"), tmp_path / "cache")


def test_shards_train_and_their_results_score(tiny, tmp_path, command):
    data = parquet_data(tmp_path / "set", "numbered columns")
    run = train("pretrain-xe", tiny | {"data": data, "encoder": "patches", "trainer.max_steps": 2})
    scores = command("evaluate", run.dir, "--json", output=tmp_path / "results.json").json
    assert command("score", tmp_path / "results.json", data, "--json").json["CIDEr"] == pytest.approx(scores["CIDEr"])
