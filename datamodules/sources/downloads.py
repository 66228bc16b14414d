"""Fetching and unpacking the public data sets."""

import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from filelock import FileLock, Timeout
lazy import requests  # slow to import, and most runs download nothing

from captionrl.errors import UserError
from captionrl.runtime.progress import notice, readable_size
lazy from datamodules.sources.transfer import bytes_fetched, fetch


@dataclass(frozen=True)
class Archive:
    url: str
    size: int  # in bytes, roughly; used for the notice and to check for free disk space
    unpacked_size: int
    provides: str  # the file or folder to keep
    holds_images: bool = False
    is_flat: bool = False  # its files lie at the top, and `provides` is a new folder for them

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_MB = 10**6
_FLICKR8K = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_COCO = "http://images.cocodataset.org/zips"
_KARPATHY = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"
ARCHIVES = {
    "flickr8k": (
        Archive(f"{_FLICKR8K}/Flickr8k_text.zip", 3 * _MB, 10 * _MB, "Flickr8k_text", is_flat=True),
        Archive(f"{_FLICKR8K}/Flickr8k_Dataset.zip", 1120 * _MB, 1130 * _MB, "Flicker8k_Dataset", holds_images=True),
    ),
    "flickr30k": (Archive(_KARPATHY, 37 * _MB, 40 * _MB, "dataset_flickr30k.json"),),
    "coco": (
        Archive(_KARPATHY, 37 * _MB, 150 * _MB, "dataset_coco.json"),
        Archive(f"{_COCO}/train2014.zip", 13_510 * _MB, 13_600 * _MB, "train2014", holds_images=True),
        Archive(f"{_COCO}/val2014.zip", 6_650 * _MB, 6_700 * _MB, "val2014", holds_images=True),
    ),
}


def dataset_folder(name: str, cache_dir: Path) -> Path:
    return cache_dir.expanduser().absolute() / "datasets" / name


def missing_archives(name: str, folder: Path, with_images: bool = True) -> list[Archive]:
    wanted = [archive for archive in ARCHIVES[name] if with_images or not archive.holds_images]
    return [archive for archive in wanted if not (folder / archive.provides).exists()]


def fetch_dataset(name: str, cache_dir: Path, with_images: bool = True) -> Path:
    """Downloads the missing archives, and returns the data set's folder. No archive is left half unpacked there."""
    folder = dataset_folder(name, cache_dir)
    if name == "flickr30k" and with_images and not any(folder.glob("**/*.jpg")):
        raise UserError(
            "Flickr30k's images are given out on request only.\n"
            "1. Fill in the form at https://shannon.cs.illinois.edu/DenotationGraph/ and get flickr30k-images.tar.gz.\n"
            f"2. Unpack it so that the images lie in {folder / 'flickr30k-images'}.\n"
            "3. Run this command again. It fetches the captions itself."
        )
    if not missing_archives(name, folder, with_images):
        return folder
    scratch = folder / ".partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed run left
            missing = missing_archives(name, folder, with_images)
            _announce(name, folder, missing)
            try:
                for archive in missing:
                    _install(archive, folder, scratch)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Make room, or set cache_dir.") from error
    return folder


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notice(f"Waiting for another process that is filling {folder}.")
    else:
        lock.release()
    return lock


def _announce(name: str, folder: Path, missing: list[Archive]) -> None:
    downloads = [
        archive.size - bytes_fetched(folder / archive.name)
        for archive in missing
        if not (folder / archive.name).exists()
    ]
    if downloads:
        # Each archive is deleted once it is unpacked, so only one is on the disk at a time.
        _require_space(folder, sum(archive.unpacked_size for archive in missing) + max(downloads))
        notice(f"Downloading {name}, about {readable_size(sum(downloads))}, to {folder}.")


def _require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise UserError(
            f"{folder} needs about {readable_size(needed)}, but {readable_size(free)} is free. "
            "Make room, or set cache_dir."
        )


def _install(archive: Archive, folder: Path, scratch: Path) -> None:
    zip_path = folder / archive.name
    downloaded_here = not zip_path.exists()
    if downloaded_here:
        _download(archive, zip_path)
    try:
        _unpack(archive, zip_path, scratch / "unpacked").replace(folder / archive.provides)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        if downloaded_here:
            zip_path.unlink()
        advice = "Run the command again." if downloaded_here else "Delete it, and run the command again."
        raise UserError(f"{zip_path} is incomplete or not the expected archive ({error}). {advice}") from error
    if downloaded_here:
        zip_path.unlink()


def _download(archive: Archive, target: Path) -> None:
    try:
        fetch(archive.url, target)
    except requests.RequestException as error:
        cause = "the connection failed" if error.response is None else f"HTTP status {error.response.status_code}"
        raise UserError(
            f"Cannot download {archive.url}: {cause}. The same command goes on from there. "
            f"Or put that file in {target.parent} yourself."
        ) from error


def _unpack(archive: Archive, zip_path: Path, staging: Path) -> Path:
    """Unpacks what the archive provides, and returns its path. Every file is checked against its CRC."""
    shutil.rmtree(staging, ignore_errors=True)
    with zipfile.ZipFile(zip_path) as contents:
        members = [member for member in contents.infolist() if not member.filename.startswith("__MACOSX")]
        for member in members:
            path = PureWindowsPath(member.filename)  # knows both kinds of slash
            if path.anchor or ".." in path.parts:
                raise zipfile.BadZipFile(f"{member.filename!r} would land outside its folder")
        provided = [member for member in members if member.filename.partition("/")[0] == archive.provides]
        kept = provided or (members if archive.is_flat else [])
        if not kept:
            raise zipfile.BadZipFile(f"it has no {archive.provides}")
        _require_space(zip_path.parent, sum(member.file_size for member in kept))
        notice(f"Unpacking {archive.name}.")
        contents.extractall(staging, kept)
    return staging / archive.provides if provided else staging
