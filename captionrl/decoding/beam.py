"""Beam search over a batch of images."""

import torch
from torch import Tensor

from captionrl.decoding.search import PolicySearch
from captionrl.networks.rows import Rows, select
from captionrl.text.special import BOS, EOS, PAD


def beam_search(search: PolicySearch, width: int, max_length: int) -> Tensor:
    """(B, T): each image's best finished caption, or its best unfinished one if none ended within the limit."""
    images = torch.arange(search.images, device=search.device)
    rows = Rows.at(images * width, width)  # only live beams are rows; each image starts with one
    state, words = search.start(rows), torch.full_like(images, BOS)
    totals = torch.zeros(len(rows), device=search.device)
    prefixes = torch.full((len(rows), max_length), PAD, device=search.device)
    best, best_total = prefixes.clone(), torch.full_like(totals, -torch.inf)

    for position in range(max_length):
        scores, choices, state = search.best(rows, words, state, width)
        table = scores.new_full((search.images * width, scores.shape[1]), -torch.inf)
        table[rows.slot] = totals[:, None] + scores
        totals, picked = table.view(search.images, -1).topk(width)  # (B, width), best first

        row_in_slot = images.new_zeros(len(table)).index_copy_(
            0, rows.slot, torch.arange(len(rows), device=search.device)
        )
        parents = row_in_slot.view(-1, width).gather(1, picked // scores.shape[1])
        words, prefixes = choices[parents, picked % scores.shape[1]], prefixes[parents]
        prefixes[..., position] = words

        ended_total, ended = totals.masked_fill(words != EOS, -torch.inf).max(1)
        best = torch.where((ended_total > best_total)[:, None], prefixes[images, ended], best)
        best_total = torch.maximum(best_total, ended_total)
        unfinished = prefixes[:, 0]

        hopeful = totals + search.ceiling * (max_length - 1 - position) > best_total[:, None]
        live = (hopeful & (words != EOS)).flatten().nonzero()[:, 0]
        if len(live) == 0:
            break
        rows, state = Rows.at(live, width), select(state, parents.flatten()[live])
        words, totals, prefixes = words.flatten()[live], totals.flatten()[live], prefixes.flatten(0, 1)[live]
    return torch.where(best_total.isfinite()[:, None], best, unfinished)[:, : position + 1]
