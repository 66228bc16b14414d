"""SN, the sentence network of Wu et al. 2020 (Eq. 19 to 22): does a caption fit one image's references best?"""

import torch
from torch import Tensor

from captionrl.networks.base import Network, Shapes
from captionrl.networks.reader import CaptionReader, ReaderSettings, l2_normalise


class SentenceNetwork(Network):
    def __init__(self, settings: ReaderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.candidate_reader = CaptionReader(settings, shapes.vocabulary)
        self.reference_reader = CaptionReader(settings, shapes.vocabulary)
        # Both start with the same weights, so that captions which share words start out close. The weights are not
        # tied.
        self.reference_reader.load_state_dict(self.candidate_reader.state_dict())

    def embed_candidates(self, captions: Tensor) -> Tensor:  # (N, T) to (N, H)
        return l2_normalise(self.candidate_reader.last(captions))

    def embed_references(self, captions: Tensor) -> Tensor:
        return l2_normalise(self.reference_reader.last(captions))


def sentence_hinge(
    similarity: Tensor, positive: Tensor, negative: Tensor, margin: float, hardest: bool = True
) -> Tensor:
    """(N,), max(0, α + s·g⁻ − s·g) for each candidate s, averaged over its positives g.

    `similarity` is (N, M), candidates by references; `positive` and `negative` mark its entries. g⁻ is the hardest
    negative, or else the hinge is averaged over all negatives. With no negative it is 0.
    """
    negative_similarity, positives = similarity.masked_fill(~negative, -torch.inf), positive.sum(1).clamp_min(1)
    if hardest:
        hinges = (margin - similarity + negative_similarity.max(1, keepdim=True).values).relu()
        return (hinges * positive).sum(1) / positives
    candidate, reference = positive.nonzero(as_tuple=True)
    hinges = (margin - similarity[candidate, reference, None] + negative_similarity[candidate]).relu().sum(1)
    return hinges.new_zeros(len(similarity)).index_add(0, candidate, hinges) / positives / negative.sum(1).clamp_min(1)
