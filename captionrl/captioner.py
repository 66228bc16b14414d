"""Captioning images with a trained model."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import batched, islice
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import Ensemble, decode_candidates
from captionrl.encoders import READY, EncoderSpec, make_encoder
from captionrl.errors import UserError
from captionrl.exported import load_for_captioning
from captionrl.features import Features, Level
from captionrl.images.inputs import Source, as_image, is_batch
from captionrl.policies import Policy
from captionrl.policies.explanation import Explanation, explain_captions
from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.runtime.plugins.parts import is_users, register
from captionrl.runtime.progress import track

Run = str | os.PathLike[str]
IMAGES_PER_DECODE = 64
IMAGES_HELD = 256  # converted from arrays or bytes at a time


class Captioner:
    """
    >>> captioner = Captioner.load("runs/rl-mlpr-1a2b3c4d5e6f", beam_size=3)
    >>> captioner.caption("dog.jpg")
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        assert checkpoint.decode is not None
        self.settings = checkpoint.decode
        self.networks = {name: network.to(device) for name, network in checkpoint.networks.items()}
        self.decoder: Policy = self.networks["decoder"]
        self.encoder = make_encoder(checkpoint.encoder).to(device)

    @classmethod
    def load(
        cls,
        path: Run,
        device: str | torch.device | None = None,
        decoder: str | type[Policy] | None = None,
        encoder_weights: str | None = None,
        ensemble: Run | Iterable[Run] = (),
        **decoding: Any,
    ) -> Captioner:
        """From a stage's folder, a checkpoint, or an exported model's folder or hub id.

        `decoding` changes any of the model's `DecodeSettings`.
        `ensemble` names more models, whose probabilities are averaged with this one's.
        """
        others = [ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble
        use = register(decoder) if isinstance(decoder, type) else decoder
        checkpoint = load_for_decoding(Path(path), use, encoder_weights, decoding, list(map(Path, others)))
        if checkpoint.encoder.name == READY:
            raise UserError(
                f"{path} was trained on ready features, so it cannot read images. Use `captionrl evaluate`."
            )
        return cls(checkpoint, pick_device(device))

    @overload
    def caption(self, images: np.ndarray | Tensor) -> Any: ...  # its shape decides
    @overload
    def caption(self, images: Source) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def caption(self, images: Iterable[Source]) -> list[str]: ...
    def caption(self, images: Source | Iterable[Source]) -> str | list[str]:
        """The caption of a path, a PIL image, encoded bytes, a binary file, an array or a tensor.

        Several images, in a list or along an array's first axis, give a list of captions.
        """
        captions = []
        for result in self.caption_each(images):
            if isinstance(result, UserError):
                raise result
            captions.append(result)
        return captions if is_batch(images) else captions[0]

    __call__ = caption

    def caption_each(self, images: Source | Iterable[Source]) -> Iterator[str | UserError]:
        """Each image's caption in order, or the error that reading it gave."""
        return (item if isinstance(item, UserError) else item[0] for item in self.candidates_each(images))

    def candidates(self, image: Source) -> list[str]:
        """The different captions that diverse beams and minimum risk chose from, best first."""
        (captions,) = self.candidates_each([image])
        if isinstance(captions, UserError):
            raise captions
        return captions

    def candidates_each(
        self, images: Source | Iterable[Source], progress: bool = False
    ) -> Iterator[list[str] | UserError]:
        """Each image's candidates in order, or the error that reading it gave. `progress` needs a list of images."""
        encoded = self._encode(cast(Iterable[Source], images) if is_batch(images) else [images])
        if progress:  # counted as they are encoded, since a batch of a slow encoder takes a minute
            encoded = track(encoded, "Captioning", len(cast(Sized, images)))
        while batch := list(islice(encoded, IMAGES_PER_DECODE)):
            readable = [levels for levels in batch if isinstance(levels, dict)]
            tokens = iter(self._decode(_stack(readable)).tolist() if readable else [])
            for item in batch:
                yield (
                    list(dict.fromkeys(map(self.decoder.tokenizer.text, next(tokens))))
                    if isinstance(item, dict)
                    else item
                )

    @torch.no_grad()
    def explain(self, image: Source) -> Explanation:
        """The caption, with where the model looked for each word."""
        (levels,) = self._encode([image])
        if isinstance(levels, UserError):
            raise levels
        features = _stack([levels])
        return explain_captions(self.networks, features, self._decode(features)[:, 0])[0]

    def _encode(self, images: Iterable[object]) -> Iterator[dict[str, Tensor] | UserError]:
        for sources in batched(map(_image_or_error, images), IMAGES_HELD, strict=False):
            encoded = self.encoder.encode([source for source in sources if not isinstance(source, UserError)])
            yield from (source if isinstance(source, UserError) else next(encoded) for source in sources)

    def _decode(self, features: Features) -> Tensor:  # (B, K, T)
        return decode_candidates(self.decoder, features, self.settings, self.networks.get("sentence_policy"))


def load_for_decoding(
    run: Path, decoder: str | None, encoder_weights: str | None, changes: dict[str, Any], ensemble: Sequence[Path] = ()
) -> Checkpoint:
    """A captioning checkpoint, with the user's changes to how it decodes and to where its encoder's weights are."""
    checkpoint = load_for_captioning(run, decoder)
    members = [checkpoint.require("decoder", run), *(_member(other, decoder, checkpoint, run) for other in ensemble)]
    trained = members[0].settings.use
    if decoder not in (None, trained) and not any(is_users(member.settings.use) for member in members):
        raise UserError(f"{run} was trained with decoder={trained}. Another decoder needs training of its own.")
    if ensemble:
        checkpoint.networks["decoder"] = Ensemble(members)
    assert checkpoint.decode is not None
    checkpoint.decode = checkpoint.decode.changed(changes)
    if checkpoint.decode.beta < 1 and "sentence_policy" not in checkpoint.networks:
        raise UserError(f"{run} has no sentence policy, so it cannot look ahead. Leave beta at 1.")
    if checkpoint.encoder.weights or encoder_weights:
        encoder = checkpoint.encoder.with_weights(encoder_weights or checkpoint.encoder.weights)
        if encoder.portable() != checkpoint.encoder.portable():
            raise UserError(f"{encoder.weights} is not the file of encoder weights that this model was trained with.")
        checkpoint.encoder = encoder
    return checkpoint


def _member(run: Path, decoder: str | None, first: Checkpoint, first_run: Path) -> Policy:
    """Another decoder for an ensemble. It must have the first one's tokens and read the same features."""
    model = load_for_captioning(run, decoder)
    member: Policy = model.require("decoder", run)
    if isinstance(member.tokenizer, WordTokenizer) and model.vocabulary != first.vocabulary:
        raise UserError(
            f"{run} has another vocabulary than {first_run}. "
            "An ensemble's models must be trained on the same captions, with the same min_count."
        )
    leader = first.networks["decoder"]
    if (
        type(member.tokenizer).__name__ != type(leader.tokenizer).__name__
        or member.shapes.pieces != leader.shapes.pieces
    ):
        raise UserError(f"{run} has another tokenizer than {first_run}. An ensemble's models must share theirs.")
    widths = leader.shapes.features
    same_widths = all(widths.get(level, width) == width for level, width in member.shapes.features.items())
    if not (model.encoder.fits(first.encoder) and same_widths):
        raise UserError(
            f"{run} was trained on other features ({_described(model.encoder)}) than {first_run} "
            f"({_described(first.encoder)}). An ensemble's models must share their encoder."
        )
    return member


def _described(spec: EncoderSpec) -> str:
    keys = {"encoder": spec.name, "encoder_weights": spec.weights}
    sizes = {"image_size": spec.image_size, "grid_size": spec.grid_size}
    return " ".join(f"{key}={value}" for key, value in (keys | sizes).items() if value)


def pick_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device '{device}'. Try cpu or cuda.") from error


def _image_or_error(source: object) -> Path | Image.Image | UserError:
    try:
        return as_image(source)
    except UserError as error:
        return error


def _stack(images: list[dict[str, Tensor]]) -> Features:
    return {level: Level.stack([image[level] for image in images]) for level in images[0]}
