"""Which built-in code decides a stage's result."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from captionrl.checkpoint import Checkpoint, read_checkpoint
from captionrl.encoders import Encoder, make_encoder
from captionrl.metrics import score_captions
from captionrl.metrics.corpus import Corpus as ScoredCorpus
from captionrl.metrics.modules import ImageValues
from captionrl.metrics.user_metrics import UserMetric
from captionrl.networks.decoders import find_decoder, make_decoder
from captionrl.networks.renumbering import renumbered
from captionrl.pretrained.policy import PRETRAINED, PretrainedPolicy
from captionrl.runtime.files import atomic_write
from captionrl.runtime.plugins.code_digest import Code, SourceTree
from captionrl.runtime.plugins.parts import blamed, find_part, make_part
from captionrl.runtime.progress import track
from captionrl.text.vocabulary import Vocabulary
from datamodules.corpus import Corpus
from datamodules.datamodule import CaptionDataModule
from datamodules.features.extraction import extract
from datamodules.features.store import FeatureStore, LevelReader
from datamodules.loading import outlast_sigterm, worker_start_method
from datamodules.records import ImageFiles
from experiments.config.schema import EmbeddingConfig, RlConfig, XeConfig
from experiments.training.builder import Builder
from lightning_modules.base import StageModule
from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.callbacks.best import BestModel, examples_of
from lightning_modules.captioning import CaptioningModule
from lightning_modules.embedding import EmbeddingModule
from lightning_modules.rl.module import RlModule
from lightning_modules.rl.ren import RenCredit
from lightning_modules.rl.ren_eq18 import Eq18RenCredit
from lightning_modules.rl.sample_curves import SampleCurves
from lightning_modules.rl.sentence_policy import SentencePolicyCredit
from lightning_modules.xe import XeModule
from rewards.as_metrics import RewardMetrics
from rewards.credit.regularisers import Regularisers
from rewards.mix import Rewards

MEASURES_REWARDS = "a reward among the metrics"
NAMED_START = "a start from a checkpoint, which may have another vocabulary"

# All that these name counts too. Add a class here only if no code that counts names it, annotations aside.
ROOTS = (Builder, CaptionDataModule, Corpus, Vocabulary, LevelReader, ImageFiles, BestModel)
_CAPTIONING = (
    CaptioningModule,
    find_decoder,
    make_decoder,
    ScoredCorpus,
    Builder._has_whole_words,
    Builder._usual_length,
)
# These count for the stages with this class of settings, or with this setting switched on, and for no others.
ONLY_WITH: dict[type | str, tuple[Any, ...]] = {
    XeConfig: (XeConfig, XeModule, Builder._xe, *_CAPTIONING),
    RlConfig: (RlConfig, RlModule, Builder._rl, Builder.rewards, Builder._make_rewards, Rewards, *_CAPTIONING),
    EmbeddingConfig: (EmbeddingConfig, EmbeddingModule),
    PRETRAINED: (PretrainedPolicy,),
    NAMED_START: (renumbered,),
    MEASURES_REWARDS: (Builder._reward_metrics, Builder._make_rewards, RewardMetrics, Rewards),
    "weight_averaging": (WeightAveraging,),
    "sentence_policy": (SentencePolicyCredit,),
    "ren": (RenCredit, Eq18RenCredit),
    "entropy": (Regularisers,),
    "kl": (Regularisers,),
}
NEVER = (
    *(SampleCurves, RlModule._curves, examples_of, track),  # logging
    *(score_captions, ScoredCorpus.bleu_counts, ScoredCorpus.rouge),  # of the validation scores, CIDEr picks the model
    *(
        Checkpoint,
        Corpus.load,
        FeatureStore,
        atomic_write,
        extract,
        Encoder,
        make_encoder,
    ),  # storage, and what fills the store
    *(Builder.input, Builder._model, Builder._refuse_leak),  # they load, check and label checkpoints
    *(StageModule.load_from_checkpoint, read_checkpoint, UserMetric, ImageValues),
    *(blamed, find_part, make_part, outlast_sigterm, worker_start_method),
)


@cache  # a study asks for the same code once for each seed
def stage_code(source: SourceTree, settings: frozenset[type], names: frozenset[str]) -> Code:
    """`settings` are the classes of the stage's settings, and `names` the parts that it chooses or switches on."""
    configured = source.find(settings)
    roots = source.find([*ROOTS, *_only_with(settings | names)]) | configured
    skipped = source.find([*NEVER, *_only_with(ONLY_WITH)]) - roots
    code = source.code(roots, skipped, names, configured)
    return code._replace(mentions=code.mentions | names.intersection(ONLY_WITH))


@cache
def code_used_by(source: SourceTree, text: bytes) -> Code:
    """The built-in code that a user's file imports."""
    return source.code(source.used_by(text))


def _only_with(conditions: Iterable[type | str]) -> list[Any]:
    return [root for condition in conditions for root in ONLY_WITH.get(condition, ())]
