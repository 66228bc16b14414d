"""Curves that show a policy going wrong before its scores do."""

import torch
from torch import Tensor, nn

from captionrl.metrics.diagnostics import BAD_ENDINGS
from captionrl.networks.reader import replace_unknown
from captionrl.runtime.ranks import gather_rows
from captionrl.text.special import EOS
from captionrl.text.vocabulary import Vocabulary
from datamodules.batch import Batch
from rewards.rollout import Rollout

DISTINCT_AMONG = 64  # images; in a larger batch, more of them rightly share a caption
HASH_BASE = 1_000_000_007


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
            "samples/distinct": _distinct_share(tokens[:, 0], rollout.batch),
        }
        return self.latest


def _distinct_share(captions: Tensor, batch: Batch) -> Tensor:
    """Over all ranks, since a rank may hold a single image. One sample each: an image's own may rightly agree."""
    # A hash, so that it is one number for each caption however wide a rank's tensor is. PAD is 0 and adds nothing.
    hashes = (captions * torch.full_like(captions, HASH_BASE).cumprod(1)).sum(1, keepdim=True)
    hashes = gather_rows(hashes, batch.share.start, batch.global_size)[:DISTINCT_AMONG]
    return 1 - (hashes == hashes.T).tril(-1).any(1).float().mean()
