"""Makes the validation or test split, deterministically, when the data has none."""

import hashlib
import re
from collections.abc import Sequence

from captionrl.errors import UserError
from datamodules.annotations.entries import Entry, count, first_few

HELD_OUT_SHARE = 0.1
_LABELS = {"val": "validation", "test": "test"}


def complete_splits(entries: list[Entry], contents: Sequence[str]) -> list[str]:
    """Takes the missing splits out of the training images, and returns the notices. Copies have equal `contents`."""
    given = [entry.split for entry in entries]
    if "train" not in given and "test" in given:
        raise UserError(
            f"{entries[0].source}: the data has test images but none to train on. "
            "Name the folder that holds every split, or take 'test' out of the file's name."
        )
    pool, lacking = images_to_split(given), missing_splits(given)
    if not lacking:
        return _overlap_notices(entries, contents)
    if (photos := len({contents[image] for image in pool})) <= len(lacking):
        images = count(photos, "image" if photos == len(pool) else "different image")
        raise UserError(f"{entries[0].source}: {images} cannot fill the training, validation and test splits.")

    notices = _overlap_notices(entries, contents)
    splits = draw_splits([entry.name for entry in entries], given, contents)
    for entry, split in zip(entries, splits, strict=True):
        entry.split = split
    held_out = " and ".join(f"{splits.count(split):,} for {_LABELS[split]}" for split in lacking)
    lack = f"no {' or '.join(_LABELS[split] for split in lacking)} split"
    if set(given) == {"val"}:
        lack = "no training split"
    return [f"The data has {lack}: of {count(len(pool), 'image')}, held out {held_out}.", *notices]


def missing_splits(given: Sequence[str]) -> list[str]:
    return [split for split in _LABELS if "train" not in given or split not in given]


def images_to_split(given: Sequence[str]) -> list[int]:
    """The images whose split we choose: the training images, or all if the data names none."""
    if not missing_splits(given):
        return []
    return [image for image, split in enumerate(given) if split == "train"] or list(range(len(given)))


def draw_splits(names: Sequence[str], given: Sequence[str], contents: Sequence[object]) -> list[str]:
    """Each image's split. It depends only on a hash of the name, so it stays the same when images are added.

    Copies of one photo all use the alphabetically first of their names. If the data is so small that a split would get
    too few images, it also takes those whose hashes are closest to its range.
    """
    pool, lacking = images_to_split(given), missing_splits(given)
    fractions: dict[object, float] = {}
    for image in sorted(pool, key=names.__getitem__):
        fractions.setdefault(contents[image], _hash_fraction(names[image]))
    ranked = sorted(dict.fromkeys(contents[image] for image in pool), key=fractions.__getitem__)
    chosen = dict.fromkeys(ranked, "train")
    for split in lacking:
        in_range = sum(
            (fraction if split == "val" else 1 - fraction) < HELD_OUT_SHARE for fraction in fractions.values()
        )
        size = min(max(in_range, 2), len(ranked) // (len(lacking) + 1))  # CIDEr of a single image is always 0
        chosen |= dict.fromkeys((ranked if split == "val" else ranked[::-1])[:size], split)
    splits = list(given)
    for image in pool:
        splits[image] = chosen[contents[image]]
    return splits


def _hash_fraction(name: str) -> float:
    """A fixed number in [0, 1) for the image. An absolute path's folders are ignored: they depend on the machine."""
    if re.match(r"/|[A-Za-z]:/", name):
        name = name.rpartition("/")[2]
    digest = hashlib.sha256(b"captionrl split " + name.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _overlap_notices(entries: list[Entry], contents: Sequence[str]) -> list[str]:
    """Reports photos that are in two splits. They are not moved, so that scores stay comparable with published ones."""
    contents_by_split = {split: set[str]() for split in ("train", *_LABELS, "")}
    for entry, content in zip(entries, contents, strict=True):
        contents_by_split[entry.split].add(content)
    notices = []
    for split, other in (("val", "train"), ("test", "train"), ("test", "val")):
        pairs = zip(entries, contents, strict=True)
        if names := [
            entry.name for entry, content in pairs if entry.split == split and content in contents_by_split[other]
        ]:
            notices.append(
                f"The data's own splits overlap: the {other} split has a copy of "
                f"{count(len(names), f'{_LABELS[split]} image')}: {first_few(names)}."
            )
    return notices
