"""The images that a trained model may be scored on."""

from pathlib import Path, PurePosixPath

from captionrl.checkpoint import checkpoint_path, read_seen_images
from captionrl.errors import UserError
from captionrl.images.seen import SeenImages
from datamodules.prepared import PreparedData
from datamodules.sources.splits import draw_splits
from experiments.training.folders import StageFolder


def held_out_data(data: PreparedData, split: str, *runs: Path) -> PreparedData:
    """The data as the first run split it, with no image in `split` that any of the runs trained on."""
    first, *others = (seen_by(run, data) for run in runs)
    data = data.as_split_for(first.joined(others))
    if not data.split(split):
        raise UserError(f"{data.source} has no {split} image that {runs[0]} held out. Score it on other images.")
    return data


def seen_by(run: Path, data: PreparedData) -> SeenImages:
    return read_seen_images(run) or _seen_by_first_release(run, data)


def _seen_by_first_release(run: Path, data: PreparedData) -> SeenImages:
    """Those runs did not record their images, so their splits are drawn again by name, as they were then.

    The validation images that result.json shows tell whether the names are still the same.
    """
    dataset = data.dataset
    if not data.split("train"):  # a test set alone
        return SeenImages()
    result = StageFolder(checkpoint_path(run).parent).result() or {}
    shown = {(_file_name(each["image_id"]), *each["references"]) for each in result.get("examples", ())}
    validated = [i for i, image in enumerate(data.images) if (_file_name(image.id), *image.captions) in shown]
    no_splits = [""] * len(data.images)
    for names in (dataset.names, list(map(_file_name, dataset.names))):  # they may have moved into a folder
        for given in (dataset.given_splits, no_splits):  # that release missed some columns of splits
            splits = draw_splits(names, given, range(len(names)))
            if all(splits[image] == "val" for image in validated):
                return SeenImages.of(dataset.contents, splits)
    raise UserError(
        f"{run} does not record which images it trained on, and the names or splits in {data.source} have changed "
        "since. Put them back as they were, or train it again."
    )


def _file_name(name: int | str) -> str:
    return PurePosixPath(str(name)).name
