"""Beam search over a batch of images, with a length penalty and with diverse groups (Vijayakumar et al. 2016)."""

import torch
from torch import Tensor

from captionrl.decoding.search import PolicySearch
from captionrl.networks.rows import ActiveCaptions, select
from captionrl.text.special import BOS, EOS, PAD


def beam_search(
    search: PolicySearch,
    width: int,
    max_length: int,
    length_penalty: float = 0.0,
    groups: int = 1,
    diversity: float = 0.0,
) -> Tensor:
    """(B, groups, T), best first: each group's best finished caption, or its best unfinished one if none ended.

    A caption's merit is the sum of its tokens' scores, divided by their number to the power `length_penalty`.
    """
    images, size, device = search.images, width // groups, search.device
    rows = ActiveCaptions.at(torch.arange(images * groups, device=device) * size, width)  # only live beams are rows
    state, words = search.start(rows), torch.full_like(rows.slot, BOS)
    totals = torch.zeros(len(rows), device=device)
    prefixes = torch.full((len(rows), max_length), PAD, device=device)
    best = prefixes.view(images, groups, -1).clone()
    best_merit = torch.full((images, groups), -torch.inf, device=device)
    lengths = torch.arange(1.0, max_length + 1, device=device)
    divisors = lengths**length_penalty

    for position in range(max_length):
        # Earlier groups make at most `width - size` words dearer, so a beam's `width` best hold all that can win.
        scores, choices, state = search.best(rows, words, state, width)
        totals, words, parents = _advance(rows, totals[:, None] + scores, choices, images, groups, diversity)
        prefixes = prefixes[parents]  # (B, groups, size, T)
        prefixes[..., position] = words

        merit, ended = (totals / divisors[position]).masked_fill(words != EOS, -torch.inf).max(2)
        best = torch.where((merit > best_merit)[..., None], _pick(prefixes, ended), best)
        best_merit = torch.maximum(best_merit, merit)
        if position == max_length - 1:
            break

        # The most that a beam can come to: every further token scores the ceiling, and it ends wherever is best.
        reach = (totals[..., None] + search.ceiling * lengths[: -position - 1]) / divisors[position + 1 :]
        growing = (words != EOS) & totals.isfinite()
        hopeful = growing & (reach.amax(3) > best_merit[..., None])
        if groups > 1:  # a beam without hope still takes a place and steers the later groups
            hopeful = growing & hopeful.any(dim=(1, 2), keepdim=True)
        live = hopeful.flatten().nonzero()[:, 0]
        if len(live) == 0:
            break
        rows, state = ActiveCaptions.at(live, width), select(state, parents.flatten()[live])
        words, totals, prefixes = words.flatten()[live], totals.flatten()[live], prefixes.flatten(0, 2)[live]

    best = torch.where(best_merit.isfinite()[..., None], best, _pick(prefixes, totals.argmax(2)))
    order = best_merit.argsort(dim=1, descending=True, stable=True)
    return best.take_along_dim(order[..., None], 1)[..., : position + 1]


def _advance(
    rows: ActiveCaptions, totals: Tensor, choices: Tensor, images: int, groups: int, diversity: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The total, word and parent row of each next beam, as (B, groups, size), from each row's (N, k) choices.

    A word costs `diversity` for each beam of an earlier group that took it at this step. Totals do not keep the cost.
    """
    slots = images * rows.per_image
    row_in_slot = rows.slot.new_zeros(slots).index_copy_(0, rows.slot, torch.arange(len(rows), device=totals.device))
    table = totals.new_full((slots, totals.shape[1]), -torch.inf).index_copy_(0, rows.slot, totals)
    table, offered = table.view(images, groups, -1), choices[row_in_slot].view(images, groups, -1)
    picks, taken = [], offered[:, 0, :0]
    for group in range(groups):
        repeats = (offered[:, group, :, None] == taken[:, None]).sum(2)
        costed, picked = (table[:, group] - diversity * repeats).topk(rows.per_image // groups)
        taken = torch.cat([taken, offered[:, group].gather(1, picked).masked_fill(costed.isinf(), PAD)], 1)
        picks.append(picked)
    picked = torch.stack(picks, 1)
    parents = row_in_slot.view(images, groups, -1).gather(2, picked // totals.shape[1])
    return table.gather(2, picked), offered.gather(2, picked), parents


def _pick(prefixes: Tensor, beam: Tensor) -> Tensor:
    return prefixes.take_along_dim(beam[..., None, None], 2)[:, :, 0]
