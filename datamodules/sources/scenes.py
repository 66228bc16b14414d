"""Generated scenes: one to three shapes of one colour, on one side of the picture, with five captions each."""

import io
import json
import random
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from PIL import Image, ImageDraw

from captionrl.runtime.files import errors_with_path, file_digest
from captionrl.runtime.progress import notice
from datamodules.cache_files import read_cached_json, write_cached_json
from datamodules.sources.digests import content_digests

SCENES = "scenes"
SIDE = 128
COLOURS = {
    "red": (215, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 70, 215),
    "yellow": (235, 205, 40),
    "purple": (165, 50, 190),
    "black": (30, 30, 30),
}
SHAPES = ("circle", "square", "triangle")
COUNTS = ("one", "two", "three")
PLACES = {"left": "on the left", "right": "on the right", "top": "at the top", "bottom": "at the bottom"}
WORDINGS = (
    "{Count} {colour} {shapes} {place}.",
    "There {be} {count} {colour} {shapes} {place}.",
    "A picture of {count} {colour} {shapes} {place}.",
    "{Count} {colour} {shapes} near the {side} edge.",
    "The {side} side has {count} {colour} {shapes}.",
    "A picture with {count} {shapes} drawn in {colour}.",
    "A picture with something {colour} {place}.",
    "{Colour} {shapes} on a white background.",
)


def write_scenes(cache_dir: Path, count: int) -> Path:
    """The folder of `count` scenes, drawn if it is missing or damaged. An eighth each is for validation and test."""
    folder = cache_dir / SCENES / f"{count}-{file_digest(Path(__file__))[:8]}"
    manifest = folder.with_suffix(".cache")  # each file's digest
    if _is_sound(folder, manifest, cache_dir):
        return folder
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if _is_sound(folder, manifest, cache_dir):  # another process drew them in the meantime
            return folder
        if manifest.exists():
            notice(f"Some scenes in {folder} are damaged, so they are drawn again.")
        digests = {}
        for name, contents in _scene_files(count):
            path = folder / name
            if not path.exists() or path.read_bytes() != contents:  # another process may be reading the sound ones
                with errors_with_path(path):
                    path.write_bytes(contents)
            digests[name] = file_digest(path)
        write_cached_json(manifest, digests)
    return folder


def _is_sound(folder: Path, manifest: Path, cache_dir: Path) -> bool:
    digests: dict[str, str] = read_cached_json(manifest) or {}
    try:
        return bool(digests) and content_digests([folder / name for name in digests], cache_dir) == [*digests.values()]
    except FileNotFoundError:
        return False


def _scene_files(count: int) -> Iterator[tuple[str, bytes]]:
    lines = []
    for number in range(count):
        image, captions = draw_scene(random.Random(number))
        name, split = f"images/{number:05}.png", {1: "val", 2: "test"}.get(number % 8, "train")
        image.save(encoded := io.BytesIO(), "PNG")
        yield name, encoded.getvalue()
        lines.append(json.dumps({"file_name": name, "caption": captions, "split": split}) + "\n")
    yield "metadata.jsonl", "".join(lines).encode()


def draw_scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    colour, shape, side = rng.choice(list(COLOURS)), rng.choice(SHAPES), rng.choice(list(PLACES))
    count = rng.randint(1, len(COUNTS))
    paper = tuple(rng.randint(235, 255) for _ in "RGB")  # so that no held-out scene is a copy of a training one
    image = Image.new("RGB", (SIDE, SIDE), paper)
    pen = ImageDraw.Draw(image)
    for lane in rng.sample((22, 64, 106), count):
        along, inward = lane + rng.randint(-3, 3), rng.randint(19, 28)
        across = inward if side in ("left", "top") else SIDE - inward
        x, y = (across, along) if side in ("left", "right") else (along, across)
        radius = rng.randint(14, 16)
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        if shape == "triangle":
            pen.polygon([(x, top), (right, bottom), (left, bottom)], COLOURS[colour])
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), COLOURS[colour])
    words = {
        "count": COUNTS[count - 1],
        "colour": colour,
        "shapes": shape + "s" * (count > 1),
        "be": "are" if count > 1 else "is",
        "place": PLACES[side],
        "side": side,
    }
    words |= {name.title(): word.capitalize() for name, word in words.items()}
    return image, [wording.format(**words) for wording in rng.sample(WORDINGS, 5)]
