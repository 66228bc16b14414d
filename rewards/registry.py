"""Rewards by the names that recipes use."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from captionrl.errors import UserError
from captionrl.metrics.cider import IdfTable
from captionrl.metrics.clip import ClipSpec, require_open_clip
from captionrl.networks.sentence import SentenceNetwork
from captionrl.runtime.plugins.parts import accepted_options, find_part, make_part
from datamodules.corpus import Corpus
from datamodules.records import ImageFiles, require_images
from rewards.clip import ClipReward
from rewards.learned import SentenceReward, VisionLanguageReward
from rewards.mix import RewardMix, Term
from rewards.objects import ObjectReward
from rewards.overlap import BleuReward, CiderReward, RougeReward
from rewards.rollout import Reward

VISION_LANGUAGE = "vision_language"


@dataclass
class RewardSettings:
    use: str | None = None  # a built-in name or file.py:function; by default the reward's own name
    weight: float = 1.0
    network: str | None = None  # vision_language and sn: the recipe or the finished stage that trains it
    clip_model: str | None = None  # clipscore and refclipscore: an open_clip architecture; the paper's by default
    clip_weights: str | None = None  # one of its tags, or a file
    options: dict[str, Any] = field(default_factory=dict)  # its other keys, such as `eos`, which the reward is given

    def __post_init__(self) -> None:
        if not math.isfinite(self.weight):
            raise UserError(f"A reward's weight must be a finite number, not {self.weight}.")
        if self.clip_model or self.clip_weights:
            self.clip()

    def clip(self) -> ClipSpec:
        return ClipSpec.named(self.clip_model, self.clip_weights)


class BuiltIn(NamedTuple):
    make: Callable[..., Reward]  # takes the settings, the corpus and its network, and then its options
    network: str | None = None  # its name in a checkpoint
    recipe: str | None = None  # which trains that network, unless the settings name another
    uses_clip: bool = False


def _cider(settings: RewardSettings, corpus: Corpus, network: None, eos: bool = True) -> Reward:
    return CiderReward(IdfTable(corpus.idf), eos)


def _sn(settings: RewardSettings, corpus: Corpus, network: SentenceNetwork, margin: float = 0.2) -> Reward:
    return SentenceReward(network, margin)


REWARDS = {
    "cider": BuiltIn(_cider),
    "bleu": BuiltIn(lambda settings, corpus, network, eos=True: BleuReward(eos)),
    "rouge": BuiltIn(lambda settings, corpus, network, eos=True: RougeReward(eos)),
    VISION_LANGUAGE: BuiltIn(
        lambda settings, corpus, network: VisionLanguageReward(network), "embedding", "pretrain-embedding"
    ),
    "objects": BuiltIn(lambda settings, corpus, network, words=None: ObjectReward(words)),
    "sn": BuiltIn(_sn, "sn", "pretrain-sn"),
    "clipscore": BuiltIn(lambda settings, *_: ClipReward(settings.clip(), with_references=False), uses_clip=True),
    "refclipscore": BuiltIn(lambda settings, *_: ClipReward(settings.clip(), with_references=True), uses_clip=True),
}
PAPER_REWARDS = ("cider", VISION_LANGUAGE, "sn")


def find_reward(use: str) -> Any:
    """A `BuiltIn`, or the user's function or class."""
    found = find_part("reward", use, REWARDS)
    if isinstance(found, BuiltIn) and found.uses_clip:
        require_open_clip()
    return found


def reward_options(use: str) -> dict[str, Any] | None:
    found = find_reward(use)
    return accepted_options(found.make, 3) if isinstance(found, BuiltIn) else accepted_options(found, 1)


def check_reward(use: str, files: ImageFiles | None) -> None:
    """Refuse data that this reward cannot score."""
    if use in REWARDS and REWARDS[use].uses_clip:
        require_images(files)


def make_rewards(
    terms: Iterable[tuple[str, str, RewardSettings]], corpus: Corpus, load_network: Callable[[str, str], Any]
) -> RewardMix:
    """`load_network` takes a reward's name and the name of its network in a checkpoint."""
    made = {}
    for name, use, settings in terms:
        if isinstance(found := find_reward(use), BuiltIn):
            network = found.network and load_network(name, found.network)
            reward = found.make(settings, corpus, network, **settings.options)
        else:
            reward = make_part("reward", use, {}, settings.options)
        made[name] = Term(reward, settings.weight)
    return RewardMix(made)
