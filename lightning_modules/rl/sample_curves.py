"""Curves that show a policy going wrong before its scores do."""

import torch
from torch import Tensor, nn

from captionrl.metrics.diagnostics import BAD_ENDINGS
from captionrl.networks.reader import replace_unknown
from captionrl.runtime.ranks import gather_objects
from captionrl.text.special import EOS, PAD
from captionrl.text.vocabulary import Vocabulary
from rewards.rollout import Rollout

DISTINCT_AMONG = 64  # images; in a larger batch, more of them rightly share a caption


class SampleCurves(nn.Module):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        bad = [vocabulary.token(token) in BAD_ENDINGS for token in range(len(vocabulary))]
        self.is_bad_ending = nn.Buffer(torch.tensor(bad), persistent=False)
        self.latest: dict[str, Tensor] = {}  # the last batch's curves

    @torch.no_grad()
    def forward(self, rollout: Rollout) -> dict[str, Tensor]:
        tokens = rollout.word_ids
        ended = (tokens == EOS).any(-1)
        words = tokens.count_nonzero(-1) - ended.long()
        last_word = replace_unknown(tokens.gather(-1, (words[..., None] - 1).clamp_min(0)), len(self.is_bad_ending))
        assert rollout.log_probs is not None
        self.latest = {
            "samples/entropy": -rollout.log_probs.sum() / rollout.mask.sum(),  # estimated by the mean of −log p
            "samples/length": words.float().mean(),
            "samples/cut-off": 1 - ended.float().mean(),
            "samples/bad-endings": self.is_bad_ending[last_word].float().mean(),
            "samples/distinct": torch.tensor(_distinct_share(tokens), dtype=torch.float32, device=tokens.device),
        }
        return self.latest


def _distinct_share(tokens: Tensor) -> float:
    """Over all ranks, since a rank may hold a single image. One sample each: an image's own may rightly agree."""
    mine = [tuple(token for token in caption if token != PAD) for caption in tokens[:DISTINCT_AMONG, 0].tolist()]
    captions = [caption for of_rank in gather_objects(mine) for caption in of_rank][:DISTINCT_AMONG]
    return len(set(captions)) / len(captions)
