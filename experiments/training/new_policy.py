"""A policy that has not trained yet, fitted to its data: its tokens, its encoder, and its features' statistics."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from captionrl.encoders import PATCHES, READY, Encoder
from captionrl.encoders.spec import RANDOM_WEIGHTS
from captionrl.errors import UserError
from captionrl.features import PIXELS, Features
from captionrl.networks.base import Network, Shapes, evaluating
from captionrl.networks.decoders import Decoder, DecoderSettings, TunedEncoderPolicy, find_decoder, make_decoder
from captionrl.networks.layers import calibrate
from captionrl.policies import Policy
from captionrl.policies.subword_tokenizer import USUAL_PIECES, SubwordTokenizer, learn_pieces
from captionrl.pretrained.policy import PRETRAINED
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import PreparedData
from experiments.config.schema import XeConfig

CALIBRATION_IMAGES = 128
CAPTIONED_IMAGES = 2000  # whose captions give a policy with its own tokens their frequencies and its length limit


def levels_of_new_policy(settings: DecoderSettings) -> list[str]:
    return [PIXELS] if settings.encoder_blocks else list(find_decoder(settings.use).levels)


def check_new_policy(settings: DecoderSettings, data: PreparedData) -> None:
    if settings.encoder_blocks and (data.spec.name in (PATCHES, READY) or data.spec.prompt is not None):
        raise UserError("decoder.encoder_blocks needs images and a timm encoder, such as encoder=resnet50.")
    if (settings.subwords or settings.keep_case) and not issubclass(find_decoder(settings.use), Decoder):
        raise UserError(f"{settings.use} has its own tokenizer. Leave out decoder.subwords and decoder.keep_case.")


def new_policy(config: XeConfig, datamodule: CaptionDataModule) -> Policy:
    data = datamodule.data
    policy = make_decoder(config.decoder.use, _settings(config, data), _shapes(config.decoder, datamodule))
    if isinstance(policy, TunedEncoderPolicy):
        policy.encoder.load_state_dict(Encoder(data.encoder).state_dict())
    if policy.shapes.pieces:
        tokenizer = policy.tokenizer
        tokens = [
            token for text in some_captions(datamodule) for token in (*tokenizer.encode(text), tokenizer.end_token)
        ]
        policy.start_at_frequencies(torch.tensor(tokens).bincount(minlength=tokenizer.size))
    else:
        policy.start_at_frequencies(data.corpus.word_counts(datamodule.splits["train"]))
    features = _calibration_features(policy, datamodule)
    with torch.no_grad(), evaluating(policy):
        calibrate(policy, policy.decoder_features(features) if isinstance(policy, TunedEncoderPolicy) else features)
    return policy


def _settings(config: XeConfig, data: PreparedData) -> DecoderSettings:
    """A pretrained model's also name its base model, which a checkpoint does not hold."""
    if config.decoder.use != PRETRAINED:
        return config.decoder
    spec, rank = data.encoder, config.lora.rank if config.lora else 0
    alpha = config.lora.alpha if config.lora and config.lora.alpha is not None else 2 * rank
    base = {"model": spec.name, "revision": spec.weights_digest, "prompt": spec.prompt, "fast": spec.fast}
    return replace(config.decoder, options=base | {"lora_rank": rank, "lora_alpha": alpha})


def _shapes(settings: DecoderSettings, datamodule: CaptionDataModule) -> Shapes:
    shapes, data = datamodule.shapes, datamodule.data
    if settings.subwords or settings.keep_case:
        captions = [text for image in datamodule.splits["train"] for text in data.images[image].captions]
        pieces = learn_pieces(captions, settings.subwords or USUAL_PIECES, settings.keep_case)
        shapes = replace(shapes, vocabulary=SubwordTokenizer(pieces, settings.keep_case).size, pieces=pieces)
    if settings.encoder_blocks:  # its weights are loaded afterwards, and the Trainer decides its precision
        shapes = replace(shapes, encoder=asdict(replace(data.encoder.with_weights(RANDOM_WEIGHTS), bf16=None)))
    return shapes


def with_feature_statistics(network: Network, datamodule: CaptionDataModule) -> Any:
    """A new network standardises its features by the mean and the spread of some training images."""
    calibrate(network, _calibration_features(network, datamodule))
    return network


def _calibration_features(network: Network, datamodule: CaptionDataModule) -> Features:
    images = _evenly_spaced_images(datamodule, CALIBRATION_IMAGES)
    return {level: datamodule.reader.levels[level].read(images) for level in network.levels}


def some_captions(datamodule: CaptionDataModule) -> list[str]:
    images = _evenly_spaced_images(datamodule, CAPTIONED_IMAGES)
    return [text for image in images for text in datamodule.data.images[image].captions]


def _evenly_spaced_images(datamodule: CaptionDataModule, at_most: int) -> Sequence[int]:
    images = datamodule.splits["train"]
    return images[:: math.ceil(len(images) / at_most)]
