"""Which captions a step works on. The images' features are never copied for their captions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.runtime.shapes import has_fixed_shapes
from captionrl.text.special import PAD

State = tuple[Tensor, ...]  # each (N, ...), one entry per row


@dataclass(frozen=True)
class ActiveCaptions:
    """The N unfinished captions, out of a table with `per_image` captions for each image."""

    slot: Tensor  # (N,) the place in that table, flattened
    image: Tensor  # (N,)
    per_image: int

    @classmethod
    def at(cls, slot: Tensor, per_image: int) -> ActiveCaptions:
        return cls(slot, slot // per_image, per_image)

    @classmethod
    def every(cls, images: int, per_image: int, device: torch.device) -> ActiveCaptions:
        return cls.at(torch.arange(images * per_image, device=device), per_image)

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, index: Tensor | slice) -> ActiveCaptions:
        return ActiveCaptions(self.slot[index], self.image[index], self.per_image)

    def of(self, per_image: Tensor) -> Tensor:
        """Each row's entry of a (B, ...) tensor."""
        return per_image.index_select(0, self.image)

    def to_images(self, per_row: Tensor, images: int) -> Tensor:
        """(N, D) to the table, (B, per_image, D). Rows go to their images, whose features are too large to copy."""
        table = per_row.new_zeros(images * self.per_image, per_row.shape[1]).index_copy_(0, self.slot, per_row)
        return table.view(images, self.per_image, -1)

    def from_images(self, table: Tensor) -> Tensor:
        return table.flatten(0, 1).index_select(0, self.slot)


def select(state: State, index: Tensor) -> State:
    return tuple(part.index_select(0, index) for part in state)


def first(state: State, count: int) -> State:
    return state if len(state[0]) == count else tuple(part[:count] for part in state)


class Packed:
    """The real tokens of (N, T) padded captions: step by step, and longest caption first within a step."""

    def __init__(self, tokens: Tensor, padding: int = PAD) -> None:
        self.shape = tokens.shape
        real = tokens != padding
        self.counts: list[int] = [count for count in real.sum(0).tolist() if count]  # rows at each step
        self.order = real.sum(1).argsort(descending=True, stable=True)[: self.counts[0]]
        step, rank = real[self.order].T.nonzero(as_tuple=True)
        self.places = self.order[rank] * tokens.shape[1] + step

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten()[self.places]

    def unpack(self, packed: Tensor) -> Tensor:
        """(tokens, ...) to (N, T, ...), with zeros for padding."""
        padded = packed.new_zeros(self.shape.numel(), *packed.shape[1:])
        return padded.index_copy_(0, self.places, packed).unflatten(0, self.shape)


class Padded(Packed):
    """The same with fixed shapes: every caption is at every step, and unpacking hides what came of its padding."""

    def __init__(self, tokens: Tensor, padding: int = PAD) -> None:
        captions, steps = self.shape = tokens.shape
        self.counts, self.is_padding = [captions] * steps, tokens == padding
        self.order = torch.arange(captions, device=tokens.device)
        self.places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape).T.flatten()

    def unpack(self, packed: Tensor) -> Tensor:
        padded = packed.unflatten(0, self.shape[::-1]).transpose(0, 1).contiguous()
        return padded.masked_fill(self.is_padding.view(*self.shape, *[1] * (packed.ndim - 1)), 0)


def by_steps(tokens: Tensor) -> Packed:
    """(N, T) word ids, in the form that suits their device."""
    return Padded(tokens) if has_fixed_shapes(tokens.device, tokens.shape[1]) else Packed(tokens)
