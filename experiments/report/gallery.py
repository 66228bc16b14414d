"""The images of the page, with each row's caption."""

import base64
import io
from dataclasses import dataclass
from itertools import chain

import numpy as np

from captionrl.encoders import READY
from captionrl.errors import UserError
from captionrl.images.loading import load_image
from captionrl.runtime.progress import notice
from captionrl.text.word_kinds import mean_by_kind
from datamodules.records import ImageRecord
from experiments.report.results import MAIN, Results, RowResult, Run
from experiments.report.words import Word, explain_words

PICTURE_SIDE = 320
UNPICKED_SHARE = 4  # one image in this many is chosen without looking at its scores


@dataclass
class Caption:
    text: str
    score: float
    words: list[Word] | None


@dataclass
class Card:
    image: ImageRecord
    picture: str | None  # a JPEG in base64
    captions: list[Caption]  # one for each row
    place: int  # the image's index in the split
    unpicked: bool  # chosen without looking at its scores


@dataclass
class Gallery:
    cards: list[Card]  # those where the rows differ most come first
    seeds: list[int]  # whose captions are shown

    def weights_by_kind(self, row: int) -> dict[str, float]:
        """REN's mean weight for each kind of word in a row's captions; empty without a REN."""
        words = (word for card in self.cards for word in card.captions[row].words or ())
        return mean_by_kind((word.token, word.weight) for word in words if word.weight is not None)


def make_gallery(results: Results, size: int) -> Gallery:
    shared = [seed for seed in results.rows[0].runs if all(seed in row.runs for row in results.rows)]
    runs = [row.runs[shared[0]] if shared else row.first for row in results.rows]
    scores = np.stack([run.values[MAIN] for run in runs])  # (rows, images)
    size = min(size, len(results.images))
    unpicked = np.linspace(0, len(results.images) - 1, size if len(runs) == 1 else size // UNPICKED_SHARE, dtype=int)
    chosen = list(dict.fromkeys(chain(unpicked.tolist(), _most_different(results, scores))))[:size]
    chosen.sort(key=lambda image: -np.ptp(scores[:, image]))

    words = [_words(row, run, results.subject.split, chosen) for row, run in zip(results.rows, runs, strict=True)]
    cards = []
    for position, image in enumerate(chosen):
        captions = [
            Caption(run.captions[image], run.values[MAIN][image], words[i][position]) for i, run in enumerate(runs)
        ]
        record = results.images[image]
        picture = None if runs[0].data.spec.name == READY else _picture(record)
        cards.append(Card(record, picture, captions, image, image in unpicked))
    return Gallery(cards, sorted({run.stage.seed for run in runs}))


def _most_different(results: Results, scores: np.ndarray) -> list[int]:
    """Images in order of interest, taken in turn from several rankings.

    The rankings are by the spread of scores over all rows, and by each comparison's gains and losses.
    """
    row_index = {row.name: number for number, row in enumerate(results.rows)}
    gains = [
        scores[row_index[comparison.row.name]] - scores[row_index[comparison.control.name]]
        for comparison in results.comparisons
    ]
    rankings = [np.ptp(scores, axis=0), *(sign * gain for gain in gains for sign in (1, -1))]
    images: list[int] = np.argsort(-np.stack(rankings), axis=1, kind="stable").T.ravel().tolist()
    return images


def _words(row: RowResult, run: Run, split: str, images: list[int]) -> list[list[Word] | None]:
    try:
        return explain_words(run, split, images) if images else []
    except UserError as error:
        notice(f"The gallery has no attention maps or word weights for {row.name}. {error}")
        return [None] * len(images)


def _picture(image: ImageRecord) -> str:
    picture, file = load_image(image.path), io.BytesIO()
    picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    picture.info.clear()  # a photo's metadata may be private, and reports get shared
    picture.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
