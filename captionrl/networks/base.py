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


class Network(nn.Module):
    levels: ClassVar[tuple[str, ...]] = ()  # the image features that it reads

    def __init__(self, settings: Any, shapes: Shapes) -> None:
        super().__init__()
        self.settings, self.shapes = settings, shapes


@contextmanager
def evaluating(*modules: nn.Module | None) -> Iterator[None]:
    """Dropout off, and afterwards as it was."""
    training = [module for module in modules if module is not None and module.training]
    for module in training:
        module.eval()
    try:
        yield
    finally:
        for module in training:
            module.train()
