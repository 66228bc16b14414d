"""Whether a folder's captions are in its text files, its shards or its workbooks."""

from collections.abc import Callable, Sequence
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from datamodules.annotations.entries import Annotations, NotAnnotationsError, first_few
from datamodules.annotations.folders import read_folder
from datamodules.annotations.model_output import Author, author_of, walk_data
from datamodules.annotations.spreadsheets import SPREADSHEET_SUFFIXES
from datamodules.features.ready_features import feature_key
lazy from datamodules.shards.reading import read_shards  # they import this package's modules
lazy from datamodules.shards.samples import is_shard


def read_best_kind(root: Path, predictions: Sequence[Path], cache_dir: Path | None) -> list[Annotations]:
    """Text files come first, since a workbook or an archive beside them is as a rule their source or a backup."""
    tree = dict(walk_data(root))
    files = [Path(folder, name) for folder, names in tree.items() for name in names if not is_image_name(name)]
    shards = [file for file in files if is_shard(file.name)]
    workbooks = [
        file for file in files if file.suffix.lower() in SPREADSHEET_SUFFIXES and not file.name.startswith("~$")
    ]
    errors: list[NotAnnotationsError] = []

    def attempt(read: Callable[[], list[Annotations]]) -> list[Annotations]:
        try:
            return read()
        except NotAnnotationsError as error:
            errors.append(error)
            return []

    texts = attempt(lambda: read_folder(root, tree, predictions))
    if texts and not (shards or workbooks):
        return texts
    authors = {author_of(part) if part.files else Author.PEOPLE for part in texts}
    has_images = len(files) < sum(map(len, tree.values()))
    comes_first = Author.PEOPLE in authors or (Author.UNKNOWN in authors and has_images)
    if shards and not comes_first and (parts := attempt(lambda: [read_shards(shards, root, cache_dir)])):
        return parts
    if workbooks and Author.PEOPLE not in authors:
        sheets = attempt(lambda: read_folder(root, tree, predictions, SPREADSHEET_SUFFIXES))
        if sheets and not texts:
            return sheets
        if _images(sheets) & _images(texts):
            names = first_few([part.files[0].relative_to(root).as_posix() for part in texts[:2] + sheets])
            raise UserError(f"{root}: more than one file could hold the captions: {names}. Name the one that you mean.")
    if not texts:
        raise errors[-1]
    stems = {file.stem for part in texts for file in part.files}
    if unread := [file.name for file in workbooks if file.stem not in stems]:
        texts[0].notices.append(f"Passed over {first_few(unread)}, since text files hold captions too.")
    return texts


def _images(parts: list[Annotations]) -> set[str]:
    return {feature_key(entry.name) for part in parts for entry in part.entries}
