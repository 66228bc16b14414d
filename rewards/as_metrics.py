"""Rewards as metrics. They are computed from the captions' text, so every model is measured in the same way."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from captionrl.errors import UserError
from captionrl.metrics.scores import IMAGE_METRICS, METRICS, SCORE_NAMES, TAKEN_NAMES
from captionrl.metrics.user_metrics import metric_name
from captionrl.policies import Tokenizer
from captionrl.runtime.plugins.parts import find_part, is_users
from datamodules.batch import Batch
from datamodules.corpus import Corpus
from rewards.mix import RewardMix
from rewards.registry import REWARDS, RewardSettings
from rewards.rollout import Rollout


class RewardTerm(NamedTuple):
    name: str
    use: str
    settings: RewardSettings


def split_off_rewards(metrics: Iterable[str], options: Mapping[str, Any]) -> tuple[list[str], list[RewardTerm]]:
    """The metrics that read only text, and those that are rewards. `options` has the keys metrics.NAME.*."""
    of_text, terms = [], []
    for metric in metrics:
        use = metric if is_users(metric) else metric.strip().lower()
        given = dict(options.get(metric_name(use), {}))
        if not _is_reward(use, given):
            of_text.append(metric)
            continue
        if is_users(use) and metric_name(use) in TAKEN_NAMES:
            raise UserError(f"Another score is already called '{metric_name(use)}'. Rename your metric's function.")
        settings = {key: given.pop(key) for key in ("network", "clip_model", "clip_weights") if key in given}
        terms.append(RewardTerm(_score_name(use), use, RewardSettings(**settings, options=given)))
    return of_text, terms


def score_names(metrics: Iterable[str]) -> list[str]:
    """The scores that these metrics give."""
    return [name for metric in metrics for name in SCORE_NAMES.get(metric.lower(), (_score_name(metric),))]


def _score_name(metric: str) -> str:
    return IMAGE_METRICS.get(metric.lower(), metric_name(metric) if is_users(metric) else metric.lower())


def _is_reward(use: str, options: Mapping[str, Any]) -> bool:
    """Of a user's functions, a reward takes one argument beside its options, and a metric two."""
    if not is_users(use):
        return use in REWARDS and use not in METRICS
    part = find_part("metric", use, {})
    is_class = isinstance(part, type)
    if isinstance(part, nn.Module) or (is_class and issubclass(part, nn.Module)):
        part = part.forward
    elif is_class:
        part = part.__call__
    if not callable(part):
        return False
    parameters = list(inspect.signature(part).parameters.values())[is_class:]
    required = [each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    return sum(each.name not in options for each in required) == 1


class _Characters(Tokenizer):
    size, start_token, end_token = 0x110001, 0x110000, 0x110000  # one past Unicode's last

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, tokens: list[int]) -> str:
        return "".join(map(chr, tokens))


class RewardMetrics:
    def __init__(self, rewards: RewardMix, corpus: Corpus) -> None:
        self.rewards, self.tokenizer = rewards, _Characters().for_data(corpus.vocabulary, corpus.rare_words)

    def __call__(self, captions: Sequence[str], batch: Batch) -> dict[str, list[float]]:
        """Each reward's value for each image. A caption that was cut off counts as ended."""
        tokenizer, device = self.tokenizer, batch.index.device
        rows = [torch.tensor([*tokenizer.encode(caption), tokenizer.end_token]) for caption in captions]
        tokens = pad_sequence(rows, batch_first=True, padding_value=tokenizer.padding)[:, None].to(device)
        self.rewards.to(device)
        terms = self.rewards(Rollout(tokens, batch, tokenizer)).terms
        return {name: values.flatten().tolist() for name, values in terms.items()}
