"""What a model has to say about each word of its captions: where it looked, and REN's weight."""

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
from captionrl.networks.rows import Packed
from captionrl.text.special import EOS
from captionrl.text.tokenizer import detokenize
from datamodules.features.extraction import RankShard, extract
from experiments.report.results import Run


@dataclass
class Word:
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
    maps = {} if model.encoder.name == READY else _attention(model, features, tokens)
    weights = model.networks["ren"](tokens).sigmoid().tolist() if "ren" in model.networks else None

    def word(caption: int, position: int, token: int) -> Word:
        text = "·" if token == EOS else detokenize([model.vocabulary.token(token)], model.vocabulary.by_character)
        looked = {level: _as_base64(cells[caption, position]) for level, cells in maps.items()}
        return Word(text, weights[caption][position] if weights else None, looked)

    # A near tie may fall the other way on another device. Such words would not be those that were scored.
    return [
        [word(caption, position, token) for position, token in enumerate(ids[: int(tokens[caption].count_nonzero())])]
        if (maps or weights) and model.vocabulary.text(ids) == run.captions[images[caption]]
        else None
        for caption, ids in enumerate(tokens.tolist())
    ]


def _as_base64(cells: Tensor) -> str:
    return base64.b64encode(cells.numpy().tobytes()).decode()


def _features(run: Run, model: Checkpoint, images: list[int]) -> Features:
    data, levels = run.data, sorted({level for network in model.networks.values() for level in network.levels})
    records = {data.digests[image]: data.images[image] for image in images}
    for reason in extract(data.store, data.encoder, records, levels, torch.device("cpu"), RankShard()).values():
        raise UserError(reason)
    digests = {image: data.digests[image] for image in images}
    return {level: data.store.reader(level, digests).read(images) for level in levels}


def _attention(model: Checkpoint, features: Features, tokens: Tensor) -> dict[str, Tensor]:
    """(B, T, K) bytes for each level."""
    packed = Packed(tokens)
    steps = [step.attention or {} for step in model.networks["decoder"].follow(features, tokens[:, None], packed)]
    weights = {level: torch.cat([step[level] for step in steps]).float() for level in steps[0]}
    return {level: packed.unpack(255 * each / each.amax(1, keepdim=True)).byte() for level, each in weights.items()}
