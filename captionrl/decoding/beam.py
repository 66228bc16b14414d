"""Beam search over a batch of images, with a length penalty and with diverse groups (Vijayakumar et al. 2016)."""

import torch
from torch import Tensor

from captionrl.decoding.search import PolicySearch
from captionrl.networks.rows import ActiveCaptions

NO_TOKEN = -1


def beam_search(
    search: PolicySearch,
    width: int,
    max_length: int,
    length_penalty: float = 0.0,
    groups: int = 1,
    diversity: float = 0.0,
    refill: bool = False,
) -> Tensor:
    """(B, groups, T), best first: each group's best finished caption, or its best unfinished one if none ended.

    A caption's score is the sum of its tokens' scores, divided by their number to the power `length_penalty`.
    `refill` searches as transformers does: the next best beam takes the place of one that ends, and a caption that
    reaches `max_length` counts as ended.
    """
    images, size, device = search.images, width // groups, search.device
    tokenizer = search.tokenizer
    rows = ActiveCaptions.at(torch.arange(images * groups, device=device) * size, width)  # only live beams are rows
    state, words = search.start(rows), torch.full_like(rows.slot, tokenizer.start_token)
    totals = torch.zeros(len(rows), device=device)
    prefixes = torch.full((len(rows), max_length), tokenizer.padding, device=device)
    best = prefixes.view(images, groups, -1).clone()
    best_score = torch.full((images, groups), -torch.inf, device=device)
    lengths = torch.arange(1.0, max_length + 1, device=device)
    divisors = lengths**length_penalty

    for position in range(max_length):
        # Earlier groups penalise at most `width - size` words, so each beam's `width` best words are enough.
        scores, choices, state = search.best(rows, words, state, width + refill)
        candidates, earlier, is_last = totals[:, None] + scores, prefixes, position == max_length - 1
        totals, words, parents = _advance(rows, candidates, choices, images, groups, diversity)
        prefixes = earlier[parents]  # (B, groups, size, T)
        prefixes[..., position] = words

        goes_on = (words != tokenizer.end_token) & (not (refill and is_last))
        score, ended = (totals / divisors[position]).masked_fill(goes_on, -torch.inf).max(2)
        best = torch.where((score > best_score)[..., None], _pick(prefixes, ended), best)
        best_score = torch.maximum(best_score, score)
        if is_last:
            break
        if refill:
            candidates = candidates.masked_fill(choices == tokenizer.end_token, -torch.inf)
            totals, words, parents = _advance(rows, candidates, choices, images, groups, diversity)
            prefixes = earlier[parents]
            prefixes[..., position] = words

        # A beam's best possible score, for each length at which it could end, if every further token is perfect.
        best_case = (totals[..., None] + search.highest_score * lengths[: -position - 1]) / divisors[position + 1 :]
        growing = (words != tokenizer.end_token) & totals.isfinite()
        can_win = growing & (best_case.amax(3) > best_score[..., None])
        if groups > 1:
            # With groups, keep beams that cannot win: their words still count in later groups' diversity penalty.
            can_win = growing & can_win.any(dim=(1, 2), keepdim=True)
        live = can_win.flatten().nonzero()[:, 0]
        if len(live) == 0:
            break
        rows, state = ActiveCaptions.at(live, width), search.reorder(state, parents.flatten()[live])
        words, totals, prefixes = words.flatten()[live], totals.flatten()[live], prefixes.flatten(0, 2)[live]

    best = torch.where(best_score.isfinite()[..., None], best, _pick(prefixes, totals.argmax(2)))
    order = best_score.argsort(dim=1, descending=True, stable=True)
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
    table, candidates = table.view(images, groups, -1), choices[row_in_slot].view(images, groups, -1)
    picks, taken = [], candidates[:, 0, :0]
    for group in range(groups):
        repeats = (candidates[:, group, :, None] == taken[:, None]).sum(2)
        penalised, picked = (table[:, group] - diversity * repeats).topk(rows.per_image // groups)
        taken = torch.cat([taken, candidates[:, group].gather(1, picked).masked_fill(penalised.isinf(), NO_TOKEN)], 1)
        picks.append(picked)
    picked = torch.stack(picks, 1)
    parents = row_in_slot.view(images, groups, -1).gather(2, picked // totals.shape[1])
    return table.gather(2, picked), candidates.gather(2, picked), parents


def _pick(prefixes: Tensor, beam: Tensor) -> Tensor:
    return prefixes.take_along_dim(beam[..., None, None], 2)[:, :, 0]
