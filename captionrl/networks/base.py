"""What all networks share, so that one checkpoint format holds any of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn


@dataclass(frozen=True)
class Shapes:
    """The sizes that the data decides."""

    vocabulary: int
    features: dict[str, int]  # each level's width
    pieces: str | None = None  # a decoder's sub-words, which are then its vocabulary
    encoder: dict[str, Any] | None = None  # the `EncoderSpec` of a backbone that trains with its decoder


class Network(nn.Module):
    levels: ClassVar[tuple[str, ...]] = ()  # the image features that it reads

    def __init__(self, settings: Any, shapes: Shapes) -> None:
        super().__init__()
        self.settings, self.shapes = settings, shapes


@contextmanager
def evaluating(*modules: nn.Module | None) -> Iterator[None]:
    """Dropout off, and afterwards each submodule in the mode that it had."""
    given = [module for module in modules if module is not None]
    modes = {part: part.training for module in given for part in module.modules()}
    try:
        for module in given:
            module.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training
