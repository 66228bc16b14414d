"""Rewards by the names that recipes use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from captionrl.errors import UserError
from captionrl.metrics.cider import IdfTable
from captionrl.metrics.clip import ClipSpec, require_open_clip
from captionrl.runtime.plugins.parts import blamed, find_part
from datamodules.corpus import Corpus
from datamodules.records import ImageFiles, require_images
from rewards.clip import ClipReward
from rewards.learned import SentenceReward, VisionLanguageReward
from rewards.overlap import CiderReward, bleu_reward, rouge_reward
from rewards.rollout import Reward

VISION_LANGUAGE = "vision_language"


@dataclass
class RewardSettings:
    use: str | None = None  # a built-in name or file.py:function; by default the reward's own name
    weight: float = 1.0
    eos: bool = True  # cider, bleu and rouge: EOS counts as a word
    margin: float = 0.2  # sn
    network: str | None = None  # vision_language and sn: the recipe or the finished stage that trains it
    clip_model: str | None = None  # clipscore and refclipscore: an open_clip architecture; the paper's by default
    clip_weights: str | None = None  # one of its tags, or a file

    def __post_init__(self) -> None:
        if not math.isfinite(self.weight):
            raise UserError(f"A reward's weight must be a finite number, not {self.weight}.")
        if self.clip_model or self.clip_weights:
            self.clip()

    def clip(self) -> ClipSpec:
        return ClipSpec.named(self.clip_model, self.clip_weights)


class BuiltIn(NamedTuple):
    build: Callable[[RewardSettings, Corpus, Any], Reward]  # the last argument is its network
    network: str | None = None  # its name in a checkpoint
    recipe: str | None = None  # which trains that network, unless the settings name another
    uses_clip: bool = False

    def check(self, files: ImageFiles | None) -> None:
        """Refuse data that this reward cannot score."""
        if self.uses_clip:
            require_images(files)


REWARDS = {
    "cider": BuiltIn(lambda settings, corpus, _: CiderReward(IdfTable.from_tensors(corpus.idf), settings.eos)),
    "bleu": BuiltIn(lambda settings, *_: bleu_reward(settings.eos)),
    "rouge": BuiltIn(lambda settings, *_: rouge_reward(settings.eos)),
    VISION_LANGUAGE: BuiltIn(lambda _, __, network: VisionLanguageReward(network), "embedding", "pretrain-embedding"),
    "sn": BuiltIn(lambda settings, _, network: SentenceReward(network, settings.margin), "sn", "pretrain-sn"),
    "clipscore": BuiltIn(lambda settings, *_: ClipReward(settings.clip(), with_references=False), uses_clip=True),
    "refclipscore": BuiltIn(lambda settings, *_: ClipReward(settings.clip(), with_references=True), uses_clip=True),
}


def find_reward(use: str) -> BuiltIn:
    found = find_part("reward", use, REWARDS)
    if isinstance(found, BuiltIn):
        if found.uses_clip:
            require_open_clip()
        return found

    def build(*_: Any) -> Any:
        with blamed(f"Making the reward {use}"):
            return found() if isinstance(found, type) else found

    return BuiltIn(build)
