"""Validating, testing and predicting with a captioner: the same in XE, in RL and in `captionrl evaluate`."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, decode
from captionrl.errors import unknown
from captionrl.metrics import DEFAULT_METRICS, Scores
from captionrl.metrics.chair import CHAIR, CHAIR_NAMES
from captionrl.metrics.modules import CaptionScores, ImageValues
from captionrl.metrics.scores import DIAGNOSTIC_NAMES, SCORE_NAMES, parse_metrics, split_metrics
from captionrl.metrics.user_metrics import metric_name
from captionrl.policies import Policy
from captionrl.runtime.plugins.parts import is_users
from captionrl.runtime.precision import full_precision
from captionrl.runtime.ranks import sum_over_ranks
from datamodules.batch import Batch
from lightning_modules.base import ModuleSettings, StageModule
from rewards.as_metrics import RewardMetrics, RewardTerm, score_names, split_off_rewards
from rewards.registry import REWARDS

# The metric to compute for each name that `monitor` may give.
METRIC_OF = {name.lower(): metric for metric in (*SCORE_NAMES, *REWARDS) for name in (metric, *score_names([metric]))}


@dataclass
class CaptioningSettings(ModuleSettings):
    metrics: str = ",".join(DEFAULT_METRICS)  # what validation measures: built-in names and file.py:function
    metrics_options: dict[str, Any] = field(default_factory=dict)  # the keys metrics.FUNCTION.NAME
    monitor: str | None = None  # the validation score whose best value picks the model

    def default_monitor(self) -> str:
        return "CIDEr"

    def all_metrics(self) -> list[str]:
        """The usual scores are always there, since tables and reports compare stages by them. So is the monitored."""
        asked = self.monitor or ""
        monitored = asked if is_users(asked) else METRIC_OF.get(asked.lower().removeprefix("val/"), "")
        return list(dict.fromkeys(filter(None, [*DEFAULT_METRICS, *split_metrics(self.metrics), monitored])))

    def measured_rewards(self) -> list[RewardTerm]:
        return split_off_rewards(self.all_metrics(), self.metrics_options)[1]

    def score_names(self) -> list[str]:
        return list(dict.fromkeys([*score_names(self.all_metrics()), *DIAGNOSTIC_NAMES]))

    def monitored(self) -> str:
        """`monitor` as the scores spell it."""
        asked, spellings = self.monitor or self.default_monitor(), {name.lower(): name for name in self.score_names()}
        spellings |= {"bleu": "BLEU-4", "rouge": "ROUGE-L", CHAIR: CHAIR_NAMES[0]}
        if (name := metric_name(asked).removeprefix("val/").lower()) not in spellings:
            raise unknown("monitor", asked, self.score_names())
        return spellings[name]


class Captioned(NamedTuple):
    image_id: int | str
    caption: str
    references: list[str]


class CaptioningModule(StageModule):
    settings_type = CaptioningSettings
    decodes_in_full_precision = True  # in validation, so that `evaluate` gives the same score on any machine

    def __init__(self, model: Checkpoint, settings: CaptioningSettings) -> None:
        super().__init__(model, settings)
        assert model.decode is not None
        self.decoding, self.tokenizer, self.monitor = model.decode, self.policy.tokenizer, settings.monitored()
        of_text, _ = split_off_rewards(settings.all_metrics(), settings.metrics_options)
        self.caption_scores = CaptionScores(parse_metrics(of_text, options=settings.metrics_options))
        self.reward_metrics: RewardMetrics | None = None  # they need the data, so its owner gives them
        self.image_results = ImageValues()
        self.captioned: dict[int, Captioned] = {}  # by place in the data set, from the latest validation or test
        self.report: Scores | None = None

    @property
    def policy(self) -> Policy:
        policy: Policy = self.networks["decoder"]
        return policy

    def policies(self) -> list[Policy]:
        """The policy, and any copies of it."""
        return [self.policy]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.policy.parameter_groups(self.settings.optimiser.lr)

    def caption(self, batch: Batch, settings: DecodeSettings) -> Tensor:  # (B, T)
        return decode(self.policy, batch.features, settings, self.checkpoint.networks.get("sentence_policy"))

    def xe_loss(self, batch: Batch, smoothing: float = 0.0, scheduled_sampling: float = 0.0) -> Tensor:
        """Per token of the whole batch, so that ranks with longer captions count for more, as in one process."""
        targets = self.tokenizer.encode_references(batch.texts, batch.references)
        log_probs = self.policy.score_references(batch.features, targets, smoothing, scheduled_sampling)
        token_count = sum_over_ranks((targets != self.tokenizer.padding).sum())
        return -log_probs.sum() * self.trainer.world_size / token_count

    def predict_step(self, batch: Batch, _: int) -> list[dict[str, Any]]:
        """In the layout of COCO's results files."""
        captions = map(self.tokenizer.text, self.caption(batch, self.decoding).tolist())
        return [{"image_id": image, "caption": text} for image, text in zip(batch.image_ids, captions, strict=True)]

    def validation_step(self, batch: Batch, _: int) -> None:
        with full_precision() if self.decodes_in_full_precision else nullcontext():
            self._score_captions(self.caption(batch, self.decoding), batch)

    def _score_captions(self, tokens: Tensor, batch: Batch) -> None:
        captions = list(map(self.tokenizer.text, tokens.tolist()))
        self.caption_scores.update(captions, batch.texts, batch.index, batch.image_ids)
        others = {name: values.flatten().tolist() for name, values in self.other_scores(tokens, batch).items()}
        others |= self.reward_metrics(captions, batch) if self.reward_metrics else {}
        results = [
            [image, {name: values[row] for name, values in others.items()}]
            for row, image in enumerate(zip(batch.image_ids, captions, batch.texts, strict=True))
        ]
        self.image_results.update(results, batch.index)

    def other_scores(self, tokens: Tensor, batch: Batch) -> dict[str, Tensor]:
        """One value for each image, of scores that need more than the text. Their means become `reward_scores`."""
        return {}

    def compute_scores(self) -> dict[str, float]:
        self.report, results = self.caption_scores.report(), self.image_results.compute()
        self.caption_scores.reset()
        self.image_results.reset()
        self.score_notes = self.report.notes
        self.captioned = {index: Captioned(*image) for index, (image, _) in results.items()}
        others = [scores for _, scores in results.values()]
        per_image = {name: [scores[name] for scores in others] for name in others[0]}
        measured = (
            {name: per_image.pop(name) for name in self.reward_metrics.rewards.terms} if self.reward_metrics else {}
        )
        self.report.add(Scores({name: fmean(values) for name, values in measured.items()}, measured))
        self.reward_scores = {name: fmean(values) for name, values in per_image.items()}
        return self.report.corpus
