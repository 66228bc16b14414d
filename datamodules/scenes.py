"""Generated scenes: one to three shapes of one colour, on one side of the picture, with five captions each."""

import json
import random
from pathlib import Path

from filelock import FileLock
from PIL import Image, ImageDraw

from captionrl.files import atomic_write, file_digest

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
    """The folder of `count` scenes, drawn if it is not there yet. An eighth each is for validation and for test."""
    folder = cache_dir / SCENES / f"{count}-{file_digest(Path(__file__))[:8]}"
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "metadata.jsonl").exists():
            lines = []
            for number in range(count):
                image, captions = draw_scene(random.Random(number))
                name, split = f"images/{number:05}.png", {1: "val", 2: "test"}.get(number % 8, "train")
                image.save(folder / name)
                lines.append(json.dumps({"file_name": name, "caption": captions, "split": split}) + "\n")
            with atomic_write(folder / "metadata.jsonl") as file:  # last, so it vouches for the images
                file.write("".join(lines).encode())
    return folder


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
