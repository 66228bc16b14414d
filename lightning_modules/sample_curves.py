"""Curves that show a policy going wrong before its scores do."""

import torch
from torch import Tensor, nn

from captionrl.decoding import Samples
from captionrl.metrics.diagnostics import BAD_ENDINGS
from captionrl.text.special import EOS
from captionrl.text.vocabulary import Vocabulary


class SampleCurves(nn.Module):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        bad = [vocabulary.token(token) in BAD_ENDINGS for token in range(len(vocabulary))]
        self.is_bad_ending = nn.Buffer(torch.tensor(bad), persistent=False)

    @torch.no_grad()
    def forward(self, samples: Samples) -> dict[str, Tensor]:
        tokens = samples.tokens
        ended, steps = (tokens == EOS).any(-1), tokens.count_nonzero(-1)
        words = steps - ended.long()
        last_word = tokens.gather(-1, (words[..., None] - 1).clamp_min(0))
        firsts = tokens[:, 0]  # one per image: an image's own samples may rightly agree
        repeats = (firsts[:, None] == firsts).all(-1).tril(-1).any(1)
        return {
            "samples/entropy": -samples.log_probs.sum() / steps.sum(),  # per token; the mean surprise estimates it
            "samples/length": words.float().mean(),
            "samples/cut-off": 1 - ended.float().mean(),
            "samples/bad-endings": self.is_bad_ending[last_word].float().mean(),
            "samples/distinct": 1 - repeats.float().mean(),
        }
