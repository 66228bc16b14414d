"""The settings of the RL update."""

from dataclasses import dataclass

from captionrl.errors import UserError
from captionrl.networks.reader import ReaderSettings
from captionrl.runtime.settings import require_range
from lightning_modules.rl.baselines import BASELINES, NEED_SEVERAL_SAMPLES


@dataclass
class AuxiliarySettings:
    """A network that is made in the RL stage. Sizes that are left out are the decoder's width."""

    width: int | None = None
    hidden: int | None = None

    def reader(self, decoder_width: int) -> ReaderSettings:
        width, hidden = (decoder_width if size is None else size for size in (self.width, self.hidden))
        return ReaderSettings(width, hidden)


@dataclass
class SentencePolicySettings(AuxiliarySettings):
    beta: float = 0.6  # the word policy's share in lookahead
    guidance: float = 1.0  # η
    lr: float | None = None  # by default the word policy's
    printed: bool = False  # Eq. 8 as printed, with c_t in the baseline of word t, which biases the gradient

    def __post_init__(self) -> None:
        require_range(self, "beta", low=0, high=1)
        require_range(self, "guidance", "lr", low=0)


@dataclass
class RenSettings(AuxiliarySettings):
    gamma: float = 15.0
    lr: float = 1e-4  # of plain SGD: Adam would cancel γ
    printed: bool = False  # Eq. 16 as printed

    def __post_init__(self) -> None:
        require_range(self, "gamma", "lr", low=0)


@dataclass
class RlSettings:
    samples: int = 5  # per image
    baseline: str = "greedy"  # a built-in name, or file.py:function
    sample_dropout: bool = True  # the decoder's dropout stays on while it samples
    entropy: float = 0.0  # the weight of a bonus for the entropy of whole captions
    kl: float = 0.0  # the weight of a penalty for their KL divergence from the model that the stage started from
    sentence_policy: SentencePolicySettings | None = None
    ren: RenSettings | None = None

    def __post_init__(self) -> None:
        require_range(self, "samples", low=1, high=1024)
        require_range(self, "entropy", "kl", low=0)
        if self.kl and self.sample_dropout:
            raise UserError("kl would count the noise of dropout as divergence. Set sample_dropout=false.")
        if self.samples == 1 and self.baseline in NEED_SEVERAL_SAMPLES:
            raise UserError(f"The {self.baseline} baseline compares an image's samples. Set samples=2 or more.")

    @property
    def needs_frozen_policy(self) -> bool:
        """A user's own baseline may ask for it."""
        return bool(self.kl or self.ren) or self.baseline == "frozen" or self.baseline not in BASELINES
