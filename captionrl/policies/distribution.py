"""The distribution that tokens are drawn from: the policy's softmax at a temperature, cut to its likeliest tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.runtime.settings import require_range


@dataclass
class Distribution:
    """They apply in this order, as in transformers. Tokens that tie with the last one kept are kept too."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None  # keeps the fewest likeliest tokens that have this much probability together

    def __post_init__(self) -> None:
        require_range(self, "temperature", low=0.01, high=100)
        require_range(self, "top_k", low=1)
        require_range(self, "top_p", low=0.01, high=1)

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p not in (None, 1)

    def log_probs(self, logits: Tensor, given: Tensor | None = None) -> Tensor:
        """(N, V) from (N, V), with −∞ for the tokens that are cut.

        The `given` tokens (N,), which are being scored, are never cut. They were drawn earlier, and rounding or an
        update since then may have moved one just past the edge.
        """
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.truncates:
            logits = logits.masked_fill(self._cut(logits.detach().softmax(1), given), -torch.inf)
        return logits.log_softmax(1)

    def truncate_(self, probabilities: Tensor, given: Tensor | None = None) -> Tensor:
        """The same cut, in place, of an (N, V) softmax that has the temperature already."""
        if self.truncates:
            probabilities.masked_fill_(self._cut(probabilities, given), 0).div_(probabilities.sum(1, keepdim=True))
        return probabilities

    def _cut(self, probabilities: Tensor, given: Tensor | None) -> Tensor:
        vocabulary = probabilities.shape[1]
        probabilities = probabilities.to(torch.promote_types(probabilities.dtype, torch.float32))  # for the running sum
        likeliest = probabilities.topk(min(self.top_k or vocabulary, vocabulary)).values
        least = likeliest[:, -1:]
        if self.top_p not in (None, 1):
            kept_by_top_k = probabilities.where(probabilities >= least, 0).sum(1, keepdim=True)
            last = torch.searchsorted(likeliest.cumsum(1), self.top_p * kept_by_top_k)
            least = likeliest.gather(1, last.clamp_max(likeliest.shape[1] - 1))
        cut = probabilities < least
        return cut if given is None else cut.scatter_(1, given[:, None], False)


SOFTMAX = Distribution()
