"""How well rewards agree with people's grades."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import kendalltau

from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.text.tokenizer import detokenize, tokenize
from captionrl.text.vocabulary import Vocabulary
from datamodules.annotations.grades import Graded
from datamodules.loading import BatchIndices, BatchReader
from rewards.mix import RewardMix
from rewards.rollout import Rollout

IMAGES_PER_BATCH = 64  # SN's negatives come from the batch, as in training


def reward_agreement(rewards: RewardMix, pairs: Sequence[Graded], reader: BatchReader) -> dict[str, dict[str, float]]:
    """Kendall's tau-c and tau-b for each reward. Every person's grade of a pair is one observation."""
    by_image: dict[int, list[Graded]] = defaultdict(list)
    for pair in pairs:
        by_image[pair.image].append(pair)
    scores: dict[str, list[float]] = defaultdict(list)
    grades: list[int] = []
    # The graded captions keep their rare words, whose ids follow the vocabulary's.
    every_word = Vocabulary([*reader.corpus.vocabulary.words, *reader.corpus.rare_words])
    tokenizer = WordTokenizer(len(every_word)).for_data(every_word)
    for images in np.array_split(list(by_image), -(-len(by_image) // IMAGES_PER_BATCH)):
        groups = [by_image[image] for image in images]
        terms = rewards(_rollout(groups, reader, tokenizer)).terms
        for row, group in enumerate(groups):
            for column, pair in enumerate(group):
                grades += pair.grades
                for name, term in terms.items():
                    scores[name] += [float(term[row, column])] * len(pair.grades)
    return {
        name: {f"tau-{kind}": float(np.nan_to_num(kendalltau(values, grades, variant=kind).statistic)) for kind in "cb"}
        for name, values in scores.items()
    }


def _rollout(groups: list[list[Graded]], reader: BatchReader, tokenizer: WordTokenizer) -> Rollout:
    """The graded captions in the place of samples. Short groups repeat their last."""
    width = max(map(len, groups))
    pairs = [group[min(column, len(group) - 1)] for group in groups for column in range(width)]
    captions = reader.corpus.references(torch.tensor([pair.source for pair in pairs]))
    tokens = captions[torch.arange(len(pairs)), torch.tensor([pair.number for pair in pairs])]
    texts = [detokenize(tokenize(reader.images[pair.source].captions[pair.number])) for pair in pairs]
    batch = reader[BatchIndices([group[0].image for group in groups], slice(0, len(groups)))]
    return Rollout(tokens.unflatten(0, (len(groups), width)), batch, tokenizer, texts=texts)
