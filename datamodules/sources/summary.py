"""What `captionrl inspect` reports."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from datamodules.annotations import gc_paused
from datamodules.annotations.entries import Entry
from datamodules.records import SPLITS
from datamodules.sources.dataset import DEFAULT_SCENE_COUNT, check_missing_files, existing_path, photo_ids, survey_data
from datamodules.sources.digests import content_digests
from datamodules.sources.downloads import ARCHIVES, dataset_folder, missing_archives
from datamodules.sources.scenes import SCENES, write_scenes
from datamodules.sources.splits import complete_splits

_MISSING_NAMES_SHOWN = 20


def summarise(data: str, cache_dir: Path, features: Path | None = None) -> dict[str, Any]:
    """Counts the images that training would use. If it would stop, says why, and counts all that were read."""
    if data == SCENES:
        data = str(write_scenes(cache_dir, DEFAULT_SCENE_COUNT))
    path = _downloaded(data, cache_dir) if data in ARCHIVES else existing_path(data)
    with gc_paused():
        survey = survey_data(path, cache_dir, features)
    entries, notices, problems = survey.entries, list(survey.notices), []
    try:
        notices += check_missing_files(survey)
        entries = survey.found()
    except UserError as error:
        problems.append(str(error))
    given = _split_sizes(entries)
    contents = [str(entry.id) for entry in entries]
    if not problems:
        paths = [Path(file) for file in survey.paths if file]
        contents = photo_ids(entries, paths, content_digests(paths, cache_dir))
    try:
        notices += complete_splits(entries, contents)
    except UserError as error:
        problems.append(str(error))
    missing = survey.missing()
    return {
        "format": survey.annotations.format,
        "files": [str(file) for file in survey.annotations.files],
        "images": len(entries),
        "captions": sum(len(entry.captions) for entry in entries),
        "splits": given if given and "train" not in given else _split_sizes(entries),
        "captions_per_image": _spread([len(entry.captions) for entry in entries]),
        "caption_words": _spread([len(caption.split()) for entry in entries for caption in entry.captions]),
        "ready_features": survey.ready_features,
        "missing_images": len(missing),
        "missing_examples": [entry.name for entry in missing[:_MISSING_NAMES_SHOWN]],
        "notices": notices,
        "problems": problems,
    }


def _downloaded(name: str, cache_dir: Path) -> Path:
    folder = dataset_folder(name, cache_dir)
    if missing_archives(name, folder, with_images=False):
        raise UserError(f"{name} is not in {folder} yet. Fetch it with: captionrl prepare data={name}")
    return folder


def _split_sizes(entries: list[Entry]) -> dict[str, int]:
    sizes = Counter(entry.split for entry in entries)
    return {split: sizes[split] for split in SPLITS if sizes[split]}


def _spread(values: list[int]) -> dict[str, float]:
    mean = round(statistics.fmean(values), 2)
    return {"min": min(values), "median": statistics.median(values), "mean": mean, "max": max(values)}
