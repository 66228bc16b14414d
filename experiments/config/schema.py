"""Every key of a stage. A part's own settings stand beside that part."""

from dataclasses import dataclass, field
from typing import Any

from captionrl.decoding import DecodeSettings
from captionrl.errors import UserError, unknown
from captionrl.networks.decoders import DecoderSettings
from captionrl.networks.reader import ReaderSettings
from captionrl.pretrained.policy import PRETRAINED
from captionrl.runtime.settings import require_range
from datamodules.prepared import DataSettings
from lightning_modules.base import ModuleSettings
from lightning_modules.captioning import CaptioningSettings
from lightning_modules.embedding import EmbeddingSettings
from lightning_modules.rl.settings import RlSettings
from lightning_modules.xe import XeSettings
from rewards.registry import VISION_LANGUAGE

PARTS = ("ren", "sentence_policy")  # of an RL stage, which are off until a key of theirs is set
SIZES = ("paper", "small", "tiny")
EMBEDDING_NETWORKS = ("embedding", "sn")


@dataclass
class PartSettings:
    """A Lightning callback or logger."""

    use: str | None = None  # the name of one of Lightning's classes, or file.py:Class; by default the entry's own name
    options: dict[str, Any] = field(default_factory=dict)  # its other keys, which the class is made with


@dataclass
class StageConfig(DataSettings, ModuleSettings):
    size: str = "paper"
    runs_dir: str = "runs"
    batch_size: int = 64  # images in a step, over all ranks
    min_epoch_batches: int = 20  # an epoch passes over a small data set until it has this many
    workers: int | None = None  # loader processes for each rank; by default a few for a GPU, and none for a CPU
    save_minutes: float = 10  # between resume checkpoints, beside the one after each epoch
    trainer: dict[str, Any] = field(default_factory=dict)  # passed to Lightning's Trainer
    callbacks: dict[str, PartSettings | None] = field(default_factory=dict)
    loggers: dict[str, PartSettings | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        DataSettings.__post_init__(self)
        ModuleSettings.__post_init__(self)
        require_range(self, "batch_size", "min_epoch_batches", low=1)
        require_range(self, "save_minutes", low=0)
        require_range(self, "workers", low=0, high=2**32 - 1)


@dataclass
class CaptionerConfig(StageConfig, CaptioningSettings):
    beam_size: int = 1  # this and the next six hold in validation, and for the saved model
    length_penalty: float | None = None  # counts only with a beam, so that beam_size=1 can switch off a recipe's
    max_length: int | None = None
    risk_samples: int | None = None
    temperature: float | None = None
    no_repeat_ngram: int | None = None
    allow_doubling: bool | None = None  # by default, only where a token may be less than a word
    gradient_checkpointing: bool = False  # a pretrained model computes its layers twice, to need less memory

    def __post_init__(self) -> None:
        StageConfig.__post_init__(self)
        self.decoding(None)
        self.monitored()

    def decoding(self, usual_length: int | None, beta: float = 1.0, whole_words: bool = False) -> DecodeSettings:
        """Digits, pieces of words and Chinese characters are often doubled by right, and `whole_words` hardly ever."""
        settings: dict[str, Any] = {"max_length": usual_length, "allow_doubling": not whole_words}
        for name in (*settings, "risk_samples", "temperature", "no_repeat_ngram"):
            if (value := getattr(self, name)) is not None:
                settings[name] = value
        if self.beam_size > 1 and self.length_penalty is not None:
            settings["length_penalty"] = self.length_penalty
        # A pretrained model searches as transformers does, so that it gives the same captions once it is exported.
        return DecodeSettings(self.beam_size, beta, **settings, refill_beams=bool(self.model))


@dataclass
class LoraSettings:
    rank: int = 16
    alpha: int | None = None  # the update is scaled by alpha / rank; by default twice the rank

    def __post_init__(self) -> None:
        require_range(self, "rank", low=1, high=4096)
        require_range(self, "alpha", low=0)


@dataclass
class XeConfig(CaptionerConfig, XeSettings):
    decoder: DecoderSettings = field(default_factory=DecoderSettings)
    start_from: str | None = None  # a recipe, a finished stage's folder or a checkpoint, whose decoder trains on
    lora: LoraSettings | None = None  # for a pretrained model; without it, its language layers themselves train

    def __post_init__(self) -> None:
        if bool(self.model) != (self.decoder.use == PRETRAINED) and not self.start_from:
            raise UserError("model= and decoder=pretrained go together. The recipes vlm-xe and rl-vlm set both.")
        if self.lora and not self.model:
            raise UserError("lora is for a pretrained model. Use the recipe vlm-xe or rl-vlm.")
        CaptionerConfig.__post_init__(self)
        XeSettings.__post_init__(self)


@dataclass
class EmbeddingConfig(StageConfig, EmbeddingSettings):
    network: str = "embedding"
    reader: ReaderSettings = field(default_factory=ReaderSettings)

    def __post_init__(self) -> None:
        StageConfig.__post_init__(self)
        EmbeddingSettings.__post_init__(self)
        require_range(self, "batch_size", low=2)  # negatives come from the batch
        if self.network not in EMBEDDING_NETWORKS:
            raise unknown("network", self.network, EMBEDDING_NETWORKS)


@dataclass
class RlConfig(CaptionerConfig, RlSettings):
    start_from: str = "pretrain-xe"  # a recipe, a finished stage's folder or a checkpoint
    start_decoder: str | None = None  # file.py:Class, where that folder or checkpoint has a decoder of your own

    def __post_init__(self) -> None:
        CaptionerConfig.__post_init__(self)
        RlSettings.__post_init__(self)
        if not self.reward_terms():
            raise UserError("An RL stage needs a reward, such as rewards.cider.weight=1.")
        weights = [settings.weight for _, use, settings in self.reward_terms() if use == VISION_LANGUAGE]
        if self.sentence_policy and self.sentence_policy.guidance and not weights:
            raise UserError("Guidance needs the vision_language reward. Add it, or set sentence_policy.guidance=0.")
        if self.sentence_policy and min(weights, default=0) < 0:
            raise UserError("With a sentence policy, the vision_language reward's weight cannot be negative.")


MODULES: dict[str, type[StageConfig]] = {"xe": XeConfig, "embedding": EmbeddingConfig, "rl": RlConfig}
