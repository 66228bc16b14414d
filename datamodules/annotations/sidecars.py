"""One text file beside each image, with one caption on each line."""

from pathlib import Path

from captionrl.images.loading import is_image_name
from datamodules.annotations.entries import (
    MARKED,
    Annotations,
    Collector,
    Entry,
    change_notice,
    count,
    first_few,
    id_of,
    read_text,
    remove_plain_markers,
    stem_of,
)
from datamodules.annotations.given_splits import is_split_list


def sidecar_names(names: list[str]) -> dict[str, str]:
    """For one folder's files, each image's text file: `dog.txt` or `dog.jpg.txt`."""
    texts = {name[:-4].lower(): name for name in names if name[-4:].lower() == ".txt"}
    images = filter(is_image_name, names) if texts else ()
    pairs = ((image, texts.get(image.lower()) or texts.get(stem_of(image).lower())) for image in images)
    return {image: text for image, text in pairs if text}


def read_sidecars(root: Path, tree: dict[str, list[str]]) -> Annotations:
    entries = []
    without_image: list[str] = []
    sources: list[Path] = []
    marked = 0
    for folder, names in tree.items():
        texts = sidecar_names(names)
        for image in filter(is_image_name, names):
            name = Path(folder, image).relative_to(root).as_posix()
            captions: list[str] = []
            if image in texts:
                sources.append(Path(folder, texts[image]))
                collector = _read_lines(sources[-1])
                captions = collector.entries.popitem()[1].captions
                marked += len(collector.changes.get(MARKED, ()))
            entries.append(Entry(id_of(name), name, captions, "", root / "*.txt", 1))
        if texts:
            unmatched = sorted({name for name in names if name.lower().endswith(".txt")} - set(texts.values()))
            without_image += [name for name in unmatched if Path(folder) != root or not is_split_list(root / name)]
    notices = (
        [f"Skipped {count(len(without_image), 'text file')} with no image: {first_few(without_image)}."]
        if without_image
        else []
    )
    if marked := marked + len(remove_plain_markers(entries)):
        notices.append(f"{change_notice(MARKED, marked)}.")
    return Annotations("text file beside each image", [], entries, notices, sources)


def _read_lines(path: Path) -> Collector:
    collector = Collector(path, "line")
    for number, line in enumerate(read_text(path).split("\n"), 1):
        collector.add(number, path.name, line)
    return collector
