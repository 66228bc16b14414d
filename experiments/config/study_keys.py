"""The keys that a study lays over its rows' recipes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from omegaconf import DictConfig

from experiments.config.recipe import Recipe
from experiments.config.schema import PARTS


@dataclass
class StudyKeys:
    """What a study adds to a recipe, beside the keys that `train` would take."""

    last: Mapping[str, Any] = field(default_factory=dict)  # a row's keys for its last stage alone
    layers: Sequence[Mapping[str, Any]] = ()  # for all rows; a later one wins, and a row's own keys win over all
    used: set[str] = field(default_factory=set)  # those of the layers' keys that a stage has taken

    def merged(self) -> dict[str, Any]:
        return {key: value for layer in self.layers for key, value in layer.items()}

    def for_stage(self, recipe: Recipe) -> Iterator[tuple[str, str, Any]]:
        """Each key as written, without its prefix, and its value. A recipe's name stands for all that extend it."""
        prefixes = ["", *(f"{path.stem}." for path, _ in recipe.layers())]
        for layer, prefix in product(self.layers, prefixes):
            yield from ((key, key.removeprefix(prefix), layer[key]) for key in layer if key.startswith(prefix))


def switches_on(key: str, config: DictConfig) -> bool:
    """A key for all rows must not give a control the very part or reward that it is there to lack."""
    section, _, rest = key.partition(".")
    if section == "rewards":
        return config.rewards.get(rest.partition(".")[0]) is None
    return section in PARTS and config[section] is None
