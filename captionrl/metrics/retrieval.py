"""Recall at 1, 5 and 10, for the networks that embed captions."""

import torch
from torch import Tensor
from torchmetrics import Metric

RANKS = (1, 5, 10)
QUERIES_AT_ONCE = 1024


class Recall(Metric):
    """The share of queries with a key of their own image among the k nearest. A tie counts against the query."""

    higher_is_better = True
    full_state_update = False
    hits: Tensor
    queries: Tensor

    def __init__(self, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.add_state("hits", torch.zeros(len(RANKS), dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("queries", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, queries: Tensor, query_image: Tensor, keys: Tensor, key_image: Tensor) -> None:
        for vectors, image in zip(queries.split(QUERIES_AT_ONCE), query_image.split(QUERIES_AT_ONCE), strict=True):
            similarity, is_match = vectors @ keys.T, image[:, None] == key_image
            best_match = similarity.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
            # Written with ~(a < b), so that a NaN counts against the query too.
            wrong_keys_ahead = (~(similarity < best_match) & ~is_match).sum(1)
            self.hits += (wrong_keys_ahead[:, None] < self.hits.new_tensor(RANKS)).sum(0)
            self.queries += len(vectors)

    def compute(self) -> dict[str, Tensor]:
        return {f"R@{rank}": hits / self.queries.double() for rank, hits in zip(RANKS, self.hits, strict=True)}
