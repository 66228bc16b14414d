"""Rewards that count the words shared with the references. They work on word ids, on the training device."""

from dataclasses import dataclass

from torch import Tensor

from captionrl.metrics.bleu import sentence_bleu
from captionrl.metrics.cider import IdfTable, cider_d
from captionrl.metrics.ngrams import USUAL_LENGTH
from captionrl.metrics.rouge import rouge_l
from captionrl.runtime.cuda_graphs import replayed
from captionrl.text.special import EOS, PAD
from rewards.rollout import Rollout


def _arguments(rollout: Rollout, eos: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With EOS as a word, a fragment such as "a dog with a" no longer beats the whole caption."""
    tokens, references = rollout.tokens, rollout.reference_tokens
    if not eos:
        tokens, references = (ids.masked_fill(ids == EOS, PAD) for ids in (tokens, references))
    return tokens, rollout.image, references


@dataclass
class CiderReward:
    """CIDEr-D with the training split's IDF, so that it never depends on the other images of a batch."""

    table: IdfTable
    eos: bool = True

    def __call__(self, rollout: Rollout) -> Tensor:
        arguments = _arguments(rollout, self.eos)
        if rollout.reference_tokens.shape[-1] > USUAL_LENGTH:  # the kernel then looks for the long ones
            return _cider(self.table, *arguments)
        return replayed(_cider, self.table, *arguments)


def _cider(table: IdfTable, tokens: Tensor, image: Tensor, references: Tensor) -> Tensor:
    return cider_d(tokens, image, references, table)


@dataclass
class BleuReward:
    """BLEU-4 of each caption by itself."""

    eos: bool = True

    def __call__(self, rollout: Rollout) -> Tensor:
        return sentence_bleu(*_arguments(rollout, self.eos))[:, 3]


@dataclass
class RougeReward:
    eos: bool = True

    def __call__(self, rollout: Rollout) -> Tensor:
        return rouge_l(*_arguments(rollout, self.eos))
