"""Downloads one file over HTTP, and goes on where an earlier attempt stopped."""

from http import HTTPStatus
from pathlib import Path

import requests
from tqdm import tqdm

CHUNK = 2**16
TIMEOUT_SECONDS = 60


def bytes_fetched(target: Path) -> int:
    part, version = _part_files(target)
    return part.stat().st_size if part.exists() and version.exists() else 0


def fetch(url: str, target: Path) -> None:
    """`target` appears only once it is whole. A broken connection is tried again for as long as that gains ground."""
    part, version = _part_files(target)
    while True:
        before = bytes_fetched(target)
        try:
            _fetch_rest(url, target, before)
            break
        except requests.ConnectionError, requests.exceptions.ChunkedEncodingError:
            if bytes_fetched(target) <= before:
                raise
    part.replace(target)
    version.unlink(missing_ok=True)


def _fetch_rest(url: str, target: Path, start: int) -> None:
    part, version = _part_files(target)
    headers = {"Accept-Encoding": "identity"}  # so that offsets are those of the file
    if start:  # with If-Range, a file that has changed since comes whole
        headers |= {"Range": f"bytes={start}-", "If-Range": version.read_text("latin-1")}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it was whole already
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start = 0
            part.write_bytes(b"")
            version.unlink(missing_ok=True)
            etag = response.headers.get("ETag", "")
            if validator := (not etag.startswith("W/") and etag) or response.headers.get("Last-Modified"):
                version.write_text(validator, "latin-1")
        total = start + int(response.headers.get("Content-Length", 0))
        with part.open("ab") as file, tqdm(initial=start, total=total or None, unit="B", unit_scale=True) as bar:
            for chunk in response.iter_content(CHUNK):
                bar.update(file.write(chunk))


def _part_files(target: Path) -> tuple[Path, Path]:
    """The bytes so far, and the server's name for that version of the file."""
    return target.with_name(f".{target.name}.part"), target.with_name(f".{target.name}.version")
