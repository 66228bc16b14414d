"""The seeded split that makes up whichever of the validation and test splits the data lacks."""

import hashlib
import re

from captionrl.errors import UserError
from datamodules.annotations.entries import Entry, count

HELD_OUT_SHARE = 0.1
_LABELS = {"val": "validation", "test": "test"}


def complete_splits(entries: list[Entry]) -> list[str]:
    """Takes the missing splits out of the training images, and returns the notices.

    An image's split follows from its name alone, so it stays put when others are added. The exception is data so
    small that a split would be left short: it borrows the images that are nearest to belonging.
    """
    given = {entry.split for entry in entries}
    if "train" not in given and "test" in given:
        raise UserError(
            f"{entries[0].source}: the data has test images but none to train on. "
            "Name the folder that holds every split, or take 'test' out of the file's name."
        )
    pool = [entry for entry in entries if entry.split == "train"] or entries
    lacking = [split for split in _LABELS if pool is entries or split not in given]
    if not lacking:
        return []
    most = len(pool) // (len(lacking) + 1)
    if most == 0:
        raise UserError(
            f"{entries[0].source}: {count(len(pool), 'image')} cannot fill the training, validation and test splits."
        )

    ranked = sorted(((_draw(entry), entry) for entry in pool), key=lambda pair: pair[0])
    for entry in pool:
        entry.split = "train"
    held_out = []
    for split in lacking:
        nearest = ranked if split == "val" else [(1 - draw, entry) for draw, entry in reversed(ranked)]
        due = sum(draw < HELD_OUT_SHARE for draw, _ in nearest)
        size = min(max(due, 2), most)  # CIDEr of a single image is always 0
        for _, entry in nearest[:size]:
            entry.split = split
        held_out.append(f"{size:,} for {_LABELS[split]}")
    lack = "no training split" if given == {"val"} else f"no {' or '.join(_LABELS[split] for split in lacking)} split"
    return [f"The data has {lack}: of {count(len(pool), 'image')}, held out {' and '.join(held_out)}."]


def _draw(entry: Entry) -> float:
    """A fixed number in [0, 1) for the image. The folders of an absolute path belong to a machine, and do not count."""
    name = entry.name.rpartition("/")[2] if re.match(r"/|[A-Za-z]:/", entry.name) else entry.name
    digest = hashlib.sha256(b"captionrl split " + name.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
