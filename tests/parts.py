"""Small networks and batches that several test files use."""

import torch
from torch.nn.utils.rnn import pad_sequence

from captionrl.features import LEVELS, POOLED, Level
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import DECODERS, DecoderSettings
from captionrl.networks.reader import ReaderSettings
from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.text.special import EOS
from captionrl.text.vocabulary import Vocabulary
from datamodules.batch import Batch
from rewards.rollout import Rollout

WIDTHS = dict(zip(LEVELS, (6, 7, 5), strict=True))
A, B, C, D = range(4, 8)  # the first words of a vocabulary


def decoder(name, vocabulary=12, dropout=0.0, small=False):
    settings = DecoderSettings(name, 8, 4, dropout, feature_dropout=dropout, tie_embeddings=small, deep_output=small)
    settings.layers = settings.heads = 2
    network = DECODERS[name](settings, Shapes(vocabulary, WIDTHS))
    with torch.no_grad():
        network.head.weight.mul_(4)  # opinionated, so that searches have something to find
        network.head.bias[EOS] = 0.5
    return network.eval()


def judge(kind, vocabulary=12, width=8):
    return kind(ReaderSettings(width, width), Shapes(vocabulary, WIDTHS))


def regions(counts=(3, 5, 2)):
    """Each image's features, with a different number of regions."""
    return [{level: torch.randn(1 if level == POOLED else n, width) for level, width in WIDTHS.items()} for n in counts]


def stacked(images):
    return {level: Level.stack([image[level] for image in images]) for level in WIDTHS}


def grouped(images):
    """Lists of token ids, by image and caption, as a padded (B, R, L) tensor."""
    most = max(map(len, images))
    captions = [
        torch.tensor(caption, dtype=torch.long) for image in images for caption in [*image, *[[]] * (most - len(image))]
    ]
    return pad_sequence(captions, batch_first=True).unflatten(0, (len(images), most))


def batch(references, texts=None):
    count = len(references)
    features, ids = stacked(regions([3] * count)), [f"image{i}.jpg" for i in range(count)]
    return Batch(torch.arange(count), features, ids, texts or [["text"]] * count, grouped(references), slice(0, count))


def trimmed(tokens):
    return [[token for token in caption if token] for caption in tokens.tolist()]


def gradients(loss, network):
    parameters = dict(network.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def rollout(tokens, batch=None, vocabulary=None, **fields):
    """Of a word decoder's (B, S, T) tokens."""
    vocabulary = vocabulary or Vocabulary([])
    return Rollout(tokens, batch, WordTokenizer(len(vocabulary)).for_data(vocabulary), **fields)
