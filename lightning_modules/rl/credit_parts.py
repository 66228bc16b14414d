"""The credit parts that a stage's settings switch on, in the order in which they apply."""

from collections.abc import Iterator, Mapping
from typing import Any

from captionrl.policies import Policy
from lightning_modules.rl.ren import RenCredit
from lightning_modules.rl.ren_eq18 import Eq18RenCredit
from lightning_modules.rl.sentence_policy import SentencePolicyCredit
from lightning_modules.rl.settings import RlSettings
from rewards.credit.base import CreditPart
from rewards.credit.regularisers import Regularisers
from rewards.credit.user_credit import EVEN, UserCredit
from rewards.credit.word_rewards import WordRewardCredit
from rewards.registry import VISION_LANGUAGE


def credit_parts(settings: RlSettings, networks: Mapping[str, Any], frozen: Policy | None) -> Iterator[CreditPart]:
    if settings.sentence_policy:
        reward_name = next((name for name, use, _ in settings.reward_terms() if use == VISION_LANGUAGE), None)
        yield SentencePolicyCredit(networks["sentence_policy"], settings.sentence_policy, reward_name)
    yield WordRewardCredit()
    if settings.ren and settings.ren.as_in_paper:
        yield Eq18RenCredit(networks["ren"], settings.ren)
    elif settings.ren:
        yield RenCredit(networks["ren"], settings.ren, networks["decoder"], settings.sampling)
    if settings.credit != EVEN:
        yield UserCredit(settings.credit, settings.credit_options)
    if settings.entropy or settings.kl:  # last, so that no other part rescales them
        yield Regularisers(settings.entropy, settings.kl, frozen, settings.sampling)
