"""Recognising what models and this program wrote, so that a search of a folder never takes it for the data."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path

from captionrl.images.loading import walk
from datamodules.annotations.entries import Annotations
from datamodules.annotations.given_splits import split_in_name

SEARCH_DEPTH = 4

_LOG_FOLDERS = ("wandb", "lightning_logs")
_RECORDS = ("run.json", "study.json", "store.json", "captionrl.json")  # of a stage, a study, a store and an export
_RECORD_START = re.compile(rb'\{\s*"format": \d')
_DIGEST_FILE = re.compile(r"[0-9a-f]{32}\.json")
_SCENES_FOLDER = re.compile(r"\d+-[0-9a-f]{8}")
_DOWNLOADS = ("flickr8k", "flickr30k", "coco")

_EVALUATE_NAME = re.compile(r"captions_.+_results\.json")
_SCORE_TITLE = re.compile(r"BLEU-\d|METEOR|ROUGE-L|CIDEr|SPICE|(Ref)?CLIPScore")
_OUR_JSON_START = re.compile(rb'\[\r?\n \{\r?\n  "image(_id)?": .+,\r?\n  "caption": ".*"\r?\n \}')
_OUTPUT_NAME = re.compile(r"(?<![a-z])(pred(s|ict[a-z]*)?|results?|out(puts?)?|generated|submission|hyps?)(?![a-z])")
_DATA_NAME = re.compile(r"caption|annotation|metadata|label|ref|train")


class Author(Enum):
    """Who wrote a file's captions, as far as its name and layout tell."""

    PEOPLE = auto()
    UNKNOWN = auto()
    PROBABLY_MODEL = auto()  # people may also keep their captions in the layout of results
    MODEL = auto()


def author_of(part: Annotations) -> Author:
    file, titles = part.files[0], part.titles
    name = file.name.lower()
    has_scores = titles[:2] == ("image_id", "caption") and all(map(_SCORE_TITLE.fullmatch, titles[2:]))
    if _EVALUATE_NAME.fullmatch(name) or (has_scores and len(titles) > 2):
        return Author.MODEL
    if any(entry.split for entry in part.entries):
        return Author.PEOPLE
    one_caption_per_image = all(len(entry.captions) <= 1 for entry in part.entries)
    keys = set(titles) if part.format.startswith("JSON") else set()
    is_results = one_caption_per_image and (keys == {"image_id", "caption"} or _OUTPUT_NAME.search(name))
    if is_results or _OUR_JSON_START.match(_head(file)):
        return Author.PROBABLY_MODEL
    is_like_caption_command = (part.format == "TSV" and not titles) or (
        one_caption_per_image and keys == {"image", "caption"}
    )
    is_named = _DATA_NAME.search(name) or (part.titles and split_in_name(file, file.parent))
    if is_like_caption_command or (one_caption_per_image and not is_named):
        return Author.UNKNOWN
    return Author.PEOPLE


def walk_data(root: Path) -> Iterator[tuple[str, list[str]]]:
    """The folders of a data set, without the runs, logs and caches that lie among them."""
    return walk(root, SEARCH_DEPTH, _is_our_folder)


def _is_our_folder(path: str, names: list[str]) -> bool:
    folder = Path(path)
    if folder.name in _LOG_FOLDERS or any(
        _RECORD_START.match(_head(folder / name)) for name in _RECORDS if name in names
    ):
        return True
    if folder.parent.name == "unpacked" and "source" in names:
        return True
    if folder.parent.name == "scenes":
        return bool(_SCENES_FOLDER.fullmatch(folder.name))
    if folder.parent.name == "datasets" and folder.name in _DOWNLOADS:
        return (folder.parent.parent / "digests").is_dir()
    return bool(names) and folder.name in ("digests", "feature-tables") and all(map(_DIGEST_FILE.fullmatch, names))


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(100_000)
