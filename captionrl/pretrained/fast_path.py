"""Runs only the language model, on stored prompts, and each image's prompt only once for all of its captions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers import DynamicCache

from captionrl.features import INPUTS, LAYOUT, Features
from captionrl.networks.rows import ActiveCaptions
from captionrl.pretrained.cpu_attention import speed_up_language_model
from captionrl.pretrained.encoder import from_digits


class Prompts(NamedTuple):
    embedded: Tensor  # (B, P, D), with padding after the shorter ones
    mask: Tensor  # (B, P)
    positions: Tensor  # (B, P, axes)

    def last_of(self, hidden: Tensor) -> Tensor:
        """(B, D), the output at each prompt's last place, which predicts a caption's first token."""
        return hidden[torch.arange(len(hidden), device=hidden.device), self.mask.sum(1) - 1]

    @property
    def next_position(self) -> Tensor:  # (B,)
        return self.positions.amax((1, 2)) + 1


class State(NamedTuple):
    """With one row for each image after `encode`, and for each caption from then on."""

    cache: Any  # the library's keys and values, which a step extends in place
    mask: Tensor  # (N, places in the cache)
    next_position: Tensor  # (N,)
    axes: int
    first_output: Tensor | None  # (N, D), until the first step has taken it


class FastPath(nn.Module):
    def __init__(self, model: Any) -> None:
        """It keeps no reference to the vision tower."""
        super().__init__()
        self.language_model, self.head = model.get_decoder(), model.get_output_embeddings()
        speed_up_language_model(self.language_model)

    def encode(self, features: Features) -> State:
        prompts, cache = self._prompts(features), DynamicCache()
        sees = _causal(prompts.mask.shape[1], prompts.mask.device) & prompts.mask[:, None]
        first_output = prompts.last_of(self._run(prompts.embedded, prompts.positions, sees, cache))
        return State(cache, prompts.mask, prompts.next_position, prompts.positions.shape[2], first_output)

    def start(self, memory: State, rows: ActiveCaptions) -> State:
        return self.reorder(memory, rows.image)

    def reorder(self, state: State, index: Tensor) -> State:
        cache = DynamicCache([(layer.keys[index], layer.values[index]) for layer in state.cache.layers])
        first_output = None if state.first_output is None else state.first_output[index]
        return State(cache, state.mask[index], state.next_position[index], state.axes, first_output)

    def step(self, memory: State, rows: ActiveCaptions, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        if state.first_output is not None:
            return state.first_output, state._replace(first_output=None)
        mask, positions = F.pad(state.mask, (0, 1), value=True), state.next_position[:, None, None]
        hidden = self._run(
            self._embed(tokens[:, None]), positions.expand(-1, 1, state.axes), mask[:, None], state.cache
        )
        return hidden[:, 0], state._replace(mask=mask, next_position=state.next_position + 1)

    def outputs(self, features: Features, captions: Tensor, real: Tensor, memory: State | None) -> Tensor:
        """The head's input for each real token of (B, R, T) captions, in the order of `captions[real]`.

        An image is one row: its prompt, and then its captions, each of which sees only the prompt and itself.
        With `encode`'s result as `memory`, the prompt does not run again, and that memory is used up.
        """
        prompts, device = self._prompts(features), captions.device
        images, prompt_length = prompts.mask.shape
        is_fed = F.pad(real[..., 1:], (0, 1))  # a caption's last token predicts nothing
        place = is_fed.flatten(1).cumsum(1).view_as(is_fed) - 1  # of each fed token, after its row's prompt
        image, caption, position = is_fed.nonzero(as_tuple=True)
        width = max(1, int(is_fed.sum((1, 2)).max()))

        def in_rows(values: Tensor, padding: int) -> Tensor:
            return torch.full((images, width), padding, device=device).index_put((image, place[is_fed]), values)

        embedded, axes = self._embed(in_rows(captions[is_fed], 0)), prompts.positions.shape[2]
        positions = (in_rows(position, 0) + prompts.next_position[:, None])[..., None].expand(-1, -1, axes)
        owner = F.pad(in_rows(caption, -1), (prompt_length, 0), value=-2)  # padding is -1, and the prompt -2
        same_caption = (owner[:, :, None] == owner[:, None]) & (owner[:, None] >= 0)
        sees = (F.pad(prompts.mask, (0, width))[:, None] | same_caption) & _causal(prompt_length + width, device)
        if memory is None:
            embedded, positions = (
                torch.cat([prompts.embedded, embedded], 1),
                torch.cat([prompts.positions, positions], 1),
            )
            hidden = self._run(embedded, positions, sees, None)
            first, later = prompts.last_of(hidden), hidden[:, prompt_length:]
        else:
            assert memory.first_output is not None
            first, later = memory.first_output, self._run(embedded, positions, sees[:, prompt_length:], memory.cache)

        predictor = F.pad(place[..., :-1] + 1, (1, 0))  # a token is predicted where the one before is fed
        return torch.cat([first[:, None], later], 1)[real.nonzero()[:, 0], predictor[real]]

    def idle_pass(self, device: torch.device) -> None:
        """One token through every layer."""
        zero = torch.zeros(1, 1, 1, dtype=torch.long, device=device)
        self._run(self._embed(zero[0]), zero, zero == 0, None)

    def _prompts(self, features: Features) -> Prompts:
        (vectors, mask), layout = features[INPUTS], features[LAYOUT].vectors
        mask = torch.ones(vectors.shape[:2], dtype=torch.bool, device=vectors.device) if mask is None else mask
        return Prompts(vectors.to(self.language_model.get_input_embeddings().weight.dtype), mask, from_digits(layout))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.language_model.get_input_embeddings()(tokens)

    def _run(self, embedded: Tensor, positions: Tensor, sees: Tensor, cache: Any) -> Tensor:
        """`positions` is (N, L, axes), and `sees` (N, L, all places) says what each place attends to."""
        position_ids = positions[..., 0] if positions.shape[2] == 1 else positions.permute(2, 0, 1)
        return self.language_model(
            inputs_embeds=embedded,
            position_ids=position_ids,
            attention_mask=sees[:, None],
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state


def _causal(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()
