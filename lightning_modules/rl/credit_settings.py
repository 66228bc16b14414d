"""The settings of the papers' credit parts."""

from dataclasses import dataclass

from captionrl.errors import unknown
from captionrl.networks.reader import ReaderSettings
from captionrl.runtime.settings import require_range

EXACT, EQ_18 = "exact", "eq18"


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
    estimator: str = EXACT  # of the gradient that trains REN
    gamma: float = 15.0
    lr: float = 1e-4  # times γ; of Adam, or of plain SGD with Eq. 18
    decay: float = 0.9  # of the trailing average of the policy, which the exact gradient needs
    shrinkage: float = 0.001  # pulls that REN towards even credit, or one word would get all of it
    printed: bool = False  # Eq. 16 as printed, which also switches to Eq. 18

    def __post_init__(self) -> None:
        require_range(self, "gamma", "lr", "shrinkage", low=0)
        require_range(self, "decay", low=0.1, high=0.9999)
        if self.estimator not in (EXACT, EQ_18):
            raise unknown("ren.estimator", self.estimator, (EXACT, EQ_18))

    @property
    def as_in_paper(self) -> bool:
        return self.estimator == EQ_18 or self.printed
