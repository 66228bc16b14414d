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
    first, *other_runs = (seen_by(run, data) for run in runs)
    data = data.as_split_for(first.joined(other_runs))
    if not data.split(split):
        raise UserError(f"{data.source} has no {split} image that {runs[0]} held out. Score it on other images.")
    return data


def seen_by(run: Path, data: PreparedData) -> SeenImages:
    return read_seen_images(run) or _seen_by_first_release(run, data)


def _seen_by_first_release(run: Path, data: PreparedData) -> SeenImages:
    """Runs of the first release did not record their images, so repeat that release's split by name.

    The validation examples in result.json serve as a check that the images' names have not changed.
    """
    dataset = data.dataset
    if not data.split("train"):  # a test set alone
        return SeenImages()
    result = StageFolder(checkpoint_path(run).parent).result() or {}
    shown = {(_file_name(example["image_id"]), *example["references"]) for example in result.get("examples", ())}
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
