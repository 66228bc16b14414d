"""The gallery's words, each with its attention maps and REN's weight in the form that the page reads."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import decode
from captionrl.encoders import READY
from captionrl.errors import UserError
from captionrl.features import Features
from captionrl.policies.explanation import Explanation, explain_captions
from captionrl.policies.tokenizer import END_NAME
from captionrl.text.tokenizer import detokenize
from datamodules.features.extraction import RankShard, extract
from experiments.report.results import Run


@dataclass
class Word:
    token: str
    text: str
    weight: float | None
    attention: dict[str, str]  # by level: a byte for each cell of the grid, 255 at the strongest, in base64


@torch.no_grad()
def explain_words(run: Run, split: str, images: Sequence[int]) -> list[list[Word] | None]:
    """For these images of the split. It reads stored features, so no backbone has to run for each row."""
    model = Checkpoint.load(run.stage.folder.path, run.stage.places.decoder)
    assert model.decode is not None
    features = _features(run, model, [run.data.split(split)[image] for image in images])
    tokens = decode(model.networks["decoder"], features, model.decode, model.networks.get("sentence_policy"))
    explanations = explain_captions(model.networks, features, tokens)
    # A near tie may fall the other way on another device. Such words would not be those that were scored.
    return [
        _words(explanation, model) if explanation.caption == run.captions[image] else None
        for image, explanation in zip(images, explanations, strict=True)
    ]


def _words(explanation: Explanation, model: Checkpoint) -> list[Word] | None:
    attention, weights = {} if model.encoder.name == READY else explanation.attention, explanation.word_weights
    if not (attention or weights):
        return None
    return [
        Word(
            token,
            "·" if token == END_NAME else detokenize([token], model.vocabulary.by_character),
            weights[position] if weights else None,
            {level: _as_base64(maps[position].float()) for level, maps in attention.items()},
        )
        for position, token in enumerate(explanation.tokens)
    ]


def _as_base64(cells: Tensor) -> str:
    return base64.b64encode((255 * cells / cells.max()).round().byte().numpy().tobytes()).decode()


def _features(run: Run, model: Checkpoint, images: list[int]) -> Features:
    data, levels = run.data, sorted({level for network in model.networks.values() for level in network.levels})
    records = {data.digests[image]: data.images[image] for image in images}
    for reason in extract(data.store, data.encoder, records, levels, torch.device("cpu"), RankShard()).values():
        raise UserError(reason)
    digests = {image: data.digests[image] for image in images}
    return {level: data.store.reader(level, digests).read(images) for level in levels}
