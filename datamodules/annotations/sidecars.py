"""One text file beside each image, with one caption on each line."""

from pathlib import Path

from captionrl.images import is_image_name
from datamodules.annotations.entries import Annotations, Collector, Entry, count, first_few, id_of, read_text, stem_of


def sidecar_names(names: list[str]) -> dict[str, str]:
    """For one folder's files, each image's text file: `dog.txt` or `dog.jpg.txt`."""
    texts = {name[:-4].lower(): name for name in names if name[-4:].lower() == ".txt"}
    images = filter(is_image_name, names) if texts else ()
    pairs = ((image, texts.get(image.lower()) or texts.get(stem_of(image).lower())) for image in images)
    return {image: text for image, text in pairs if text}


def read_sidecars(root: Path, tree: dict[str, list[str]]) -> Annotations:
    entries = []
    strays: list[str] = []
    for folder, names in tree.items():
        texts = sidecar_names(names)
        for image in filter(is_image_name, names):
            name = Path(folder, image).relative_to(root).as_posix()
            captions = _captions(Path(folder, texts[image])) if image in texts else []
            entries.append(Entry(id_of(name), name, captions, "", root / "*.txt", 1))
        if texts:
            strays += sorted({name for name in names if name.lower().endswith(".txt")} - set(texts.values()))
    notices = [f"Skipped {count(len(strays), 'text file')} with no image: {first_few(strays)}."] if strays else []
    return Annotations("text file beside each image", [], entries, notices)


def _captions(path: Path) -> list[str]:
    collector = Collector(path, "line")
    for number, line in enumerate(read_text(path).split("\n"), 1):
        collector.add(number, path.name, line)
    return collector.entries.popitem()[1].captions
