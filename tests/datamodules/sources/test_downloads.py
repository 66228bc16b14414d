import dataclasses
import errno
import io
import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from captionrl.errors import UserError
from datamodules.sources.dataset import load_dataset
from datamodules.sources.downloads import ARCHIVES
from datamodules.sources.transfer import CHUNK

SPLITS = {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
IMAGES = "Flickr8k_Dataset.zip"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def public_files():
    text = {f"Flickr_8k.{split}Images.txt": name for name, split in SPLITS.items()}
    text["Flickr8k.token.txt"] = "".join(f"{name}#0\tA dog .\n" for name in SPLITS)
    rows = [{"filename": name, "split": split, "sentences": [{"raw": "A dog."}]} for name, split in SPLITS.items()]
    karpathy = json.dumps({"images": rows})
    return {
        "Flickr8k_text.zip": zipped(text),
        IMAGES: zipped({f"{top}Flicker8k_Dataset/{name}": "pixels" for name in SPLITS for top in ("", "__MACOSX/")}),
        "caption_datasets.zip": zipped({f"dataset_{name}.json": karpathy for name in ARCHIVES}),
        "train2014.zip": zipped({"train2014/a.jpg": "pixels"}),
        "val2014.zip": zipped({"val2014/b.jpg": "pixels", "val2014/c.jpg": "pixels"}),
    }


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for every public host."""
    state = SimpleNamespace(
        files=public_files(), requests=[], cut=None, cut_at=lambda start: 100, sent=0, takes_ranges=True
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            state.requests.append(name)
            if name not in state.files:
                return self.send_error(404)
            contents = state.files[name]
            version = f'"{hash(contents)}"'
            goes_on = state.takes_ranges and self.headers["If-Range"] == version
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if goes_on else 0
            self.send_response(206 if goes_on else 200)
            self.send_header("Content-Length", str(len(contents) - start))
            self.send_header("ETag", version)
            self.end_headers()
            state.sent += self.wfile.write(contents[start : state.cut_at(start) if name == state.cut else None])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        host = f"http://127.0.0.1:{http.server_port}"
        for name, archives in list(ARCHIVES.items()):
            local = [dataclasses.replace(a, url=f"{host}/{a.name}", size=10**5, unpacked_size=10**5) for a in archives]
            monkeypatch.setitem(ARCHIVES, name, local)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


def splits(dataset):
    assert all(image.path.read_text() == "pixels" for image in dataset.images)
    return {image.id: image.split for image in dataset.images}


def left_in(cache, name="flickr8k"):
    return sorted(path.name for path in (cache / "datasets" / name).iterdir() if path.name[0] != ".")


@pytest.mark.parametrize(
    ("name", "size", "kept"),
    [
        ("flickr8k", "200.0 kB", ["Flicker8k_Dataset", "Flickr8k_text"]),
        ("coco", "300.0 kB", ["dataset_coco.json", "train2014", "val2014"]),
    ],
)
def test_fetches_once_however_many_ask(server, tmp_path, capsys, name, size, kept):
    with ThreadPoolExecutor(2) as pool:
        datasets = list(pool.map(lambda _: load_dataset(name, tmp_path), range(3)))
    assert [splits(dataset) for dataset in datasets] == [SPLITS] * 3
    assert len(server.requests) == len(kept)
    assert left_in(tmp_path, name) == kept
    assert f"about {size}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda server: setattr(server, "cut", IMAGES), "the connection failed"),
        (lambda server: server.files.pop(IMAGES), "HTTP status 404"),
        (lambda server: server.files.update({IMAGES: server.files[IMAGES][:300]}), "incomplete"),
        (lambda server: server.files.update({IMAGES: server.files[IMAGES].replace(b"pixels", b"pixelz")}), "CRC"),
        (lambda server: server.files.update({IMAGES: zipped({"other/a.jpg": ""})}), "has no Flicker8k_Dataset"),
        (lambda server: server.files.update({IMAGES: zipped({"Flicker8k_Dataset/../../../a": ""})}), "outside"),
    ],
)
def test_a_bad_download_never_counts_and_finished_parts_are_kept(server, tmp_path, fault, message):
    fault(server)
    with pytest.raises(UserError, match=message):
        load_dataset("flickr8k", tmp_path)
    assert left_in(tmp_path) == ["Flickr8k_text"]
    server.files, server.cut, server.requests = public_files(), None, []
    assert splits(load_dataset("flickr8k", tmp_path)) == SPLITS
    assert server.requests == [IMAGES]


def large_archive(pixels):
    padding = {"Flicker8k_Dataset/padding": pixels * 400_000}
    return zipped(padding | {f"Flicker8k_Dataset/{name}": "pixels" for name in SPLITS})


@pytest.mark.parametrize("case", ["same file", "changed file", "no ranges"])
def test_a_stopped_download_goes_on_only_with_the_same_file(server, tmp_path, case):
    server.files[IMAGES], server.cut, server.cut_at = large_archive("a"), IMAGES, lambda start: 4 * CHUNK
    with pytest.raises(UserError, match="goes on from there"):
        load_dataset("flickr8k", tmp_path)
    server.cut, server.sent, server.takes_ranges = None, 0, case != "no ranges"
    server.files[IMAGES] = large_archive("b" if case == "changed file" else "a")
    assert splits(load_dataset("flickr8k", tmp_path)) == SPLITS
    assert server.sent == len(server.files[IMAGES]) - 4 * CHUNK * (case == "same file")
    assert not list((tmp_path / "datasets/flickr8k").glob(f".{IMAGES}*"))


def test_a_connection_that_keeps_breaking_gets_there(server, tmp_path):
    server.files[IMAGES], server.cut, server.cut_at = large_archive("a"), IMAGES, lambda start: start + 2 * CHUNK
    assert splits(load_dataset("flickr8k", tmp_path)) == SPLITS
    assert server.requests.count(IMAGES) == 4


def test_the_disk_is_checked_first(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    with pytest.raises(UserError, match=r"needs about 300\.0 kB, but 200\.0 kB is free"):
        load_dataset("flickr8k", tmp_path)
    assert server.requests == []


def test_a_disk_that_fills_while_unpacking(server, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(shutil, "copyfileobj", fill)
        load_dataset("flickr8k", tmp_path)
    assert left_in(tmp_path) == ["Flickr8k_text.zip"]
    assert splits(load_dataset("flickr8k", tmp_path)) == SPLITS
    assert server.requests == ["Flickr8k_text.zip", IMAGES]


def test_the_users_own_archive_is_used_and_kept(server, tmp_path):
    folder = tmp_path / "datasets/flickr8k"
    (folder / ".partial/unpacked").mkdir(parents=True)
    (folder / IMAGES).write_bytes(server.files.pop(IMAGES))
    assert splits(load_dataset("flickr8k", tmp_path)) == SPLITS
    assert left_in(tmp_path) == ["Flicker8k_Dataset", IMAGES, "Flickr8k_text"]


def test_flickr30k_says_what_to_get_and_then_fetches_the_captions(server, tmp_path):
    folder = tmp_path / "datasets/flickr30k/flickr30k-images"
    with pytest.raises(UserError, match=r"flickr30k-images\.tar\.gz") as raised:
        load_dataset("flickr30k", tmp_path)
    assert str(folder) in str(raised.value) and server.requests == []
    folder.mkdir(parents=True)
    for name in SPLITS:
        (folder / name).write_text("pixels")
    assert splits(load_dataset("flickr30k", tmp_path)) == SPLITS


def test_ready_features_need_no_images(server, tmp_path):
    for name in SPLITS:
        np.save(tmp_path / f"{name}.npy", np.ones(4))
    assert load_dataset("coco", tmp_path / "cache", features=tmp_path).ready_features
    assert server.requests == ["caption_datasets.zip"]
