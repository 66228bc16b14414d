"""The settings of the RL update."""

from dataclasses import dataclass, field
from typing import Any

from captionrl.errors import UserError
from captionrl.policies import Distribution
from captionrl.runtime.plugins.parts import is_users
from captionrl.runtime.settings import require_range
from lightning_modules.captioning import CaptioningSettings
from lightning_modules.rl.credit_settings import RenSettings, SentencePolicySettings
from lightning_modules.rl.objectives import DPO
from rewards.credit.user_credit import EVEN
from rewards.registry import PAPER_REWARDS, RewardSettings

NEED_SEVERAL_SAMPLES = ("leave-one-out", "group-normalised")
REWARD = "reward"  # the validation score that is the weighted sum of the rewards


@dataclass
class RlSettings(CaptioningSettings):
    samples: int = 5  # per image
    sampling: Distribution = field(default_factory=Distribution)  # the gradient, entropy and KL are under it too
    sample_dropout: bool = True  # the decoder's dropout stays on while it samples
    rewards: dict[str, RewardSettings | None] = field(default_factory=dict)  # null takes an inherited one away
    baseline: str = "greedy"  # these three are a built-in name, or file.py:function
    credit: str = EVEN
    objective: str = "reinforce"
    baseline_options: dict[str, Any] = field(default_factory=dict)  # the keys baseline.NAME, and likewise below
    credit_options: dict[str, Any] = field(default_factory=dict)
    objective_options: dict[str, Any] = field(default_factory=dict)
    xe_weight: float = 0.0  # of the XE loss on the references, beside the objective
    entropy: float = 0.0  # the weight of a bonus for the entropy of whole captions
    kl: float = 0.0  # the weight of a penalty for their KL divergence from the model that the stage started from
    sentence_policy: SentencePolicySettings | None = None
    ren: RenSettings | None = None

    def __post_init__(self) -> None:
        CaptioningSettings.__post_init__(self)
        require_range(self, "samples", low=1, high=1024)
        require_range(self, "xe_weight", "entropy", "kl", low=0)
        if self.kl and self.sample_dropout:
            raise UserError("kl would count the noise of dropout as divergence. Set sample_dropout=false.")
        if self.samples == 1 and self.baseline in NEED_SEVERAL_SAMPLES:
            raise UserError(f"The {self.baseline} baseline compares an image's samples. Set samples=2 or more.")
        if self.objective == DPO:
            self._check_dpo()

    def _check_dpo(self) -> None:
        if self.samples == 1:
            raise UserError("objective=dpo compares an image's samples. Set samples=2 or more.")
        parts = {"entropy": self.entropy, "kl": self.kl, "ren": self.ren, "sentence_policy": self.sentence_policy}
        for key, is_on in (parts | {"credit": self.credit != EVEN}).items():
            if is_on:
                raise UserError(f"objective=dpo uses no advantages, so {key} would have no effect. Switch it off.")
        if self.sample_dropout:
            raise UserError("objective=dpo would count the noise of dropout as preference. Set sample_dropout=false.")

    def reward_terms(self) -> list[tuple[str, str, RewardSettings]]:
        """Each reward's name, what it uses, and its settings."""
        return [(name, settings.use or name, settings) for name, settings in self.rewards.items() if settings]

    @property
    def needs_frozen_policy(self) -> bool:
        """A user's own baseline or objective may ask for it."""
        by_ren = self.ren is not None and self.ren.as_in_paper
        by_parts = self.baseline == "frozen" or self.objective == DPO
        return bool(self.kl) or by_ren or by_parts or is_users(self.baseline) or is_users(self.objective)

    @property
    def validates_rewards(self) -> bool:
        return self._has_other_rewards or str(self.monitor).startswith(REWARD)

    @property
    def _has_other_rewards(self) -> bool:
        return any(settings.weight and use not in PAPER_REWARDS for _, use, settings in self.reward_terms())

    def default_monitor(self) -> str:
        """The papers choose their models by CIDEr. That would throw away a model that learnt another reward."""
        return REWARD if self._has_other_rewards else "CIDEr"

    def score_names(self) -> list[str]:
        return [*super().score_names(), REWARD, *(f"{REWARD}/{name}" for name, _, _ in self.reward_terms())]
