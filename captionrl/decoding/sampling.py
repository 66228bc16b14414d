"""Sampling and scoring in one pass, so that the gradient is of the very distribution that the words came from."""

from typing import NamedTuple

import torch
from torch import Tensor

from captionrl.decoding.unroll import unroll
from captionrl.features import Features, device_of, image_count
from captionrl.networks.decoders import Decoder
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.networks.stepwise import shared_weight_gradients
from captionrl.networks.word_head import draw
from captionrl.text.special import PAD


class Samples(NamedTuple):
    tokens: Tensor  # (B, S, T)
    log_probs: Tensor  # (B, S, T), with their gradient; 0 for padding


def sample(decoder: Decoder, features: Features, per_image: int, max_length: int) -> Samples:
    head, rows = decoder.head, ActiveCaptions.every(image_count(features), per_image, device_of(features))
    softmaxes = head.buffer(len(rows) * max_length)  # kept for the backward pass
    outputs: list[Tensor] = []

    def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> tuple[Tensor, State]:
        step, filled = decoder.step(memory, rows, words, state), sum(map(len, outputs))
        outputs.append(step.output)
        return draw(head.probabilities(step.output, softmaxes[filled : filled + len(rows)])), step.state

    with shared_weight_gradients(decoder):
        memory = decoder.encode(features)
        tokens = unroll(next_words, rows, decoder.start(memory, rows), max_length)
    position, slot = (tokens.T != PAD).nonzero(as_tuple=True)  # the order in which the steps made them
    log_probs = head.log_prob(torch.cat(outputs), tokens[slot, position], softmaxes[: len(slot), : head.out_features])
    padded = log_probs.new_zeros(tokens.shape).index_put((slot, position), log_probs)
    return Samples(tokens.unflatten(0, (-1, per_image)), padded.unflatten(0, (-1, per_image)))
