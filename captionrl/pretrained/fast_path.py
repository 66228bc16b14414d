"""Runs only the language model, on stored prompts, and each image's prompt only once for all of its captions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captionrl.features import INPUTS, LAYOUT, Features
from captionrl.networks.rows import ActiveCaptions
from captionrl.pretrained.attention import Attention, Cache, KeysValues, NextToken, WithinImage, take_over_attention
from captionrl.pretrained.digits import from_digits
from captionrl.pretrained.prefix_tree import PrefixTree
from captionrl.runtime.products import ColdLinear, pad_rows


class Prompts(NamedTuple):
    embedded: Tensor  # (B, P, D), with padding after the shorter ones
    mask: Tensor  # (B, P)
    positions: Tensor  # (B, P, axes)

    @property
    def sees(self) -> Tensor:  # (B, P, P)
        return self.mask[:, None].expand(-1, self.mask.shape[1], -1).tril()

    def positions_after(self, image: Tensor, depth: Tensor | int) -> Tensor:
        """(N, axes), of tokens that have `depth` others between them and their image's prompt."""
        return (self.positions.amax((1, 2))[image] + 1 + depth)[:, None].expand(-1, self.positions.shape[2])


class Memory(NamedTuple):
    prompts: Prompts
    cache: Cache
    first_output: Tensor  # (B, D), at each prompt's last place, which predicts a caption's first token


class State(NamedTuple):
    prompts: Cache  # in fp32, with a row for each image
    captions: Cache  # with a row for each caption
    steps: int


class FastPath(nn.Module):
    def __init__(self, model: Any) -> None:
        """It keeps no reference to the vision tower."""
        super().__init__()
        self.language_model, self.head = model.get_decoder(), model.get_output_embeddings()
        take_over_attention(self.language_model)
        for module in self.modules():
            if type(module) is nn.Linear:
                module.__class__ = ColdLinear

    def encode(self, features: Features) -> Memory:
        prompts = self._prompts(features)
        mask, cache = prompts.mask, dict[nn.Module, KeysValues]()
        attention = WithinImage(mask, prompts.sees, keep_in=cache)
        hidden = self._run(prompts.embedded[mask], prompts.positions[mask], attention)
        return Memory(prompts, cache, hidden[mask.sum(1).cumsum(0) - 1])

    def start(self, memory: Memory, rows: ActiveCaptions) -> State:
        prompts = {layer: KeysValues(keys.float(), values.float()) for layer, (keys, values) in memory.cache.items()}
        return State(prompts, {}, 0)

    def reorder(self, state: State, index: Tensor) -> State:
        captions = {
            layer: KeysValues(keys.index_select(0, index), values.index_select(0, index))
            for layer, (keys, values) in state.captions.items()
        }
        return state._replace(captions=captions)

    def step(self, memory: Memory, rows: ActiveCaptions, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        if state.steps == 0:
            return rows.of(memory.first_output), state._replace(steps=1)
        attention = NextToken(rows, state.prompts, memory.prompts.mask, state.captions)
        hidden = self._run(self._embed(tokens), memory.prompts.positions_after(rows.image, state.steps - 1), attention)
        return hidden, State(state.prompts, attention.captions, state.steps + 1)

    def outputs(self, features: Features, captions: Tensor, real: Tensor, memory: Memory | None) -> Tensor:
        """The head's input for each real token of (B, R, T) captions, in the order of `captions[real]`.

        With `encode`'s result as `memory`, the prompts do not run again.
        """
        prompts, tree = self._prompts(features) if memory is None else memory.prompts, PrefixTree(captions, real)
        embedded, positions = self._embed(tree.tokens), prompts.positions_after(tree.image, tree.depth)
        sees = torch.cat([prompts.mask[:, None].expand(-1, tree.sees.shape[1], -1), tree.sees], 2)
        if memory is None:
            first, later = self._run_with_prompts(prompts, embedded, positions, tree.filled, sees)
        else:
            attention = WithinImage(tree.filled, sees, earlier=memory.cache)
            first, later = memory.first_output, self._run(embedded, positions, attention) if len(embedded) else embedded
        return torch.cat([first, later]).index_select(0, tree.predictors)

    def _run_with_prompts(
        self, prompts: Prompts, embedded: Tensor, positions: Tensor, filled: Tensor, sees: Tensor
    ) -> tuple[Tensor, Tensor]:
        """In one pass: the output at each prompt's last place, and those of the tokens that follow."""
        length, width = prompts.mask.shape[1], filled.shape[1]
        places = torch.cat([prompts.mask, filled], 1)

        def joined(of_prompts: Tensor, of_tokens: Tensor) -> Tensor:
            table = of_tokens.new_zeros(*filled.shape, of_tokens.shape[1]).index_put((filled,), of_tokens)
            return torch.cat([of_prompts, table], 1)[places]

        attention = WithinImage(places, torch.cat([F.pad(prompts.sees, (0, width)), sees], 1))
        hidden = self._run(joined(prompts.embedded, embedded), joined(prompts.positions, positions), attention)
        index = (places.flatten().cumsum(0) - 1).view_as(places)  # padding has that of the token before it
        return hidden[index[:, length - 1]], hidden[index[:, length:][filled]]

    def idle_pass(self, device: torch.device) -> None:
        """One token through every layer."""
        zero = torch.zeros(1, 1, dtype=torch.long, device=device)
        self._run(self._embed(zero[0]), zero, WithinImage(zero == 0, zero[None] == 0))

    def _prompts(self, features: Features) -> Prompts:
        (vectors, mask), layout = features[INPUTS], features[LAYOUT].vectors
        mask = torch.ones(vectors.shape[:2], dtype=torch.bool, device=vectors.device) if mask is None else mask
        return Prompts(vectors.to(self.language_model.get_input_embeddings().weight.dtype), mask, from_digits(layout))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.language_model.get_input_embeddings()(tokens)

    def _run(self, embedded: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """(N, D), from (N, D) and (N, axes)."""
        padded = pad_rows(embedded)
        by_axis = F.pad(positions.T, (0, len(padded) - len(embedded)))
        return self.language_model(
            inputs_embeds=padded[None],
            position_ids=by_axis if len(by_axis) == 1 else by_axis[:, None],
            use_cache=False,
            attention=attention,
        ).last_hidden_state[0, : len(embedded)]
