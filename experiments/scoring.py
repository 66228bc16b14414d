"""What `captionrl score` does: scoring a results file against a file or folder of references."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from captionrl.errors import UserError, unknown
from captionrl.metrics.bootstrap import Difference, paired_bootstrap
from captionrl.metrics.scores import (
    DEFAULT_METRICS,
    Metric,
    Metrics,
    Scores,
    files_read_by,
    image_metrics,
    parse_metrics,
    score_captions,
    text_metrics,
)
from captionrl.runtime.files import atomic_write, refuse_to_overwrite, write_json
from datamodules.annotations import gc_paused, read_annotations, records_of
from datamodules.annotations.entries import SPLIT_WORDS, Entry, count, first_few
from datamodules.records import ImageFiles, ImageRecord
from experiments.evaluation.predictions import ImageFinder, match_predictions
from experiments.tables import csv_bytes
lazy from datamodules.sources.dataset import possible_splits
lazy from experiments.evaluation.clip_scores import (  # text-only metrics should not wait for these slow imports
    ClipScorer,
    find_image_files,
)


@dataclass
class FileScores:
    corpus: dict[str, float]
    per_image: dict[int | str, dict[str, float]]  # by image id, in the order of the references
    captions: dict[int | str, str]
    against: dict[str, float]  # the second file's corpus scores, if there is one
    comparison: dict[str, Difference]  # this file minus the second
    notes: list[str]
    inputs: list[Path] = field(default_factory=list, repr=False)  # the files that were read, and the images

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        printed: dict[str, Any] = {**self.corpus, "images": len(self.captions)}
        if self.against:
            printed["against"] = self.against
            printed["comparison"] = {name: asdict(difference) for name, difference in self.comparison.items()}
        return printed


def score_files(
    predictions_path: Path | str,
    references_path: Path | str,
    metrics: Metrics = DEFAULT_METRICS,
    against: Path | str | None = None,
    split: str | None = None,
    subset: bool = False,
) -> FileScores:
    """Score a results file in COCO's layout against any annotations that `captionrl inspect` reads.

    Every reference image of `split` needs exactly one prediction. Without `split`, that goes for each split that has
    any prediction. `subset` scores only the images that have both. `against` is a second results file for the same
    images, compared by a paired bootstrap. `metrics` is as in `captionrl.metrics.score_captions`, and may also name
    clipscore and refclipscore, for which the images must lie where training would find them.
    """
    chosen_metrics = parse_metrics(metrics, with_images=True)
    with gc_paused():
        results_files = [Path(path) for path in (predictions_path, against) if path is not None]
        annotations = read_annotations(Path(references_path), results_files)
        records = records_of(annotations)
        finder = ImageFinder(records, annotations.entries)
        matched = match_predictions(Path(predictions_path), finder, subset)
        captions = matched.captions
        _add_drawn_split(Path(references_path), annotations.entries, records, captions, subset)
        chosen, notes = _choose_images(records, captions, split)
        notes = annotations.notices + matched.notes + notes
        if subset:
            chosen, notes = _only_predicted(chosen, captions, notes)
        _require_all(chosen, captions, predictions_path, "Add them, or score only the others with --subset.")
        second_captions = {}
        if against is not None:
            second_file = match_predictions(Path(against), finder, subset)
            second_captions, notes = (
                second_file.captions,
                notes + [note for note in second_file.notes if note not in notes],
            )
            _require_all(chosen, second_captions, against, "A comparison needs the same images in both files.")

        inputs = [*results_files, *annotations.sources, *(record.path for record in records)]
        inputs += files_read_by(chosen_metrics)
        score = _scorer(
            chosen, chosen_metrics, _image_files(Path(references_path), annotations.entries, chosen, inputs)
        )
        scores = score(captions)
        result = FileScores(
            corpus=scores.corpus,
            per_image={
                record.id: {name: values[index] for name, values in scores.per_image.items()}
                for index, record in enumerate(chosen)
            },
            captions={record.id: captions[record.id] for record in chosen},
            against={},
            comparison={},
            notes=notes + scores.notes,
            inputs=inputs,
        )
        if against is not None:
            second_scores = score(second_captions)
            result.against, result.comparison = second_scores.corpus, paired_bootstrap(scores, second_scores)
            result.notes += [f"{against}: {note}" for note in second_scores.notes if note not in scores.notes]
    return result


def _image_files(
    source: Path, entries: list[Entry], records: list[ImageRecord], inputs: list[Path]
) -> Callable[[], ImageFiles]:
    """Finds the records' images when first called, and adds them to `inputs`."""

    @cache
    def find() -> ImageFiles:
        by_id = {entry.id: entry for entry in entries}
        files = find_image_files(source, [by_id[record.id] for record in records])
        inputs.extend(files.paths)
        return files

    return find


def _scorer(
    records: list[ImageRecord], metrics: list[Metric], find_files: Callable[[], ImageFiles]
) -> Callable[[dict[int | str, str]], Scores]:
    """Scores captions by image id. CLIP is loaded once, however many files are scored."""
    references = [record.captions for record in records]
    with_images = image_metrics(metrics)
    clip_scorer = ClipScorer(with_images) if with_images else None

    def score(by_id: dict[int | str, str]) -> Scores:
        captions = [by_id[record.id] for record in records]
        scores = score_captions(captions, references, text_metrics(metrics), [record.id for record in records])
        if clip_scorer:
            scores.add(clip_scorer.score(captions, references, find_files))
        return scores

    return score


def _add_drawn_split(
    source: Path,
    entries: list[Entry],
    records: list[ImageRecord],
    predicted: Collection[int | str],
    subset: bool,
) -> None:
    """If the predictions are for exactly a split that training draws from this data, the records get those splits."""
    splits = {record.split for record in records if record.id in predicted}
    is_whole = all(record.id in predicted for record in records if record.split in splits)
    if is_whole or subset or not splits <= {"", "train", "val"}:
        return
    for drawn in possible_splits(source, entries):
        names = {name for record, name in zip(records, drawn, strict=True) if record.id in predicted}
        if len(names) == 1 and drawn.count(*names) == len(predicted):
            for record, name in zip(records, drawn, strict=True):
                record.split = name
            return


def _choose_images(
    records: list[ImageRecord], predicted: Collection[int | str], split: str | None
) -> tuple[list[ImageRecord], list[str]]:
    """The records of the split that was asked for, or else of those that were predicted, and what to tell the user."""
    available = {record.split for record in records}
    if split is None:
        splits = {record.split for record in records if record.id in predicted}
    elif available == {""}:
        raise UserError("The references have no splits. Leave out --split.")
    else:
        splits = {SPLIT_WORDS.get(split.lower(), split)}
        if not splits <= available - {""}:
            raise unknown("split", split, available - {""})
    chosen = [record for record in records if record.split in splits]
    if len(chosen) == len(records):
        return chosen, []
    names = " and ".join(sorted(name or "unassigned" for name in splits))
    notes = [f"Using the {names} references: {len(chosen):,} of {count(len(records), 'image')}."]
    if outside := len(predicted) - sum(record.id in predicted for record in chosen):
        notes.append(f"Left out {count(outside, 'prediction')} for other splits.")
    return chosen, notes


def _only_predicted(
    records: list[ImageRecord], predicted: Collection[int | str], notes: list[str]
) -> tuple[list[ImageRecord], list[str]]:
    missing = [str(record.id) for record in records if record.id not in predicted]
    if len(missing) == len(records):
        raise UserError("None of the predictions is for an image of this split.")
    if missing:
        notes = [*notes, f"Left out {count(len(missing), 'image')} with no prediction: {first_few(missing)}."]
    return [record for record in records if record.id in predicted], notes


def _require_all(records: list[ImageRecord], predicted: Collection[int | str], path: Path | str, advice: str) -> None:
    if missing := [str(record.id) for record in records if record.id not in predicted]:
        share = f"{len(missing):,} of {count(len(records), 'image')}"
        raise UserError(f"{path}: no prediction for {share}: {first_few(missing)}. {advice}")


def write_per_image(scores: FileScores, path: Path | str) -> None:
    """Write each image's id, caption and scores: as JSON if the name ends in `.json`, else as CSV."""
    path = Path(path)
    refuse_to_overwrite(path, scores.inputs, "--per-image")
    rows = [{"image_id": image, "caption": scores.captions[image], **row} for image, row in scores.per_image.items()]
    try:
        if path.suffix.lower() == ".json":
            write_json(path, rows)
            return
        with atomic_write(path) as file:
            file.write(csv_bytes([rows[0].keys(), *(row.values() for row in rows)]))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
