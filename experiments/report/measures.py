"""What a report measures beside the usual scores: more metrics, and the rewards in which its rows differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captionrl.errors import UserError
from captionrl.metrics import Scores, score_captions
from captionrl.metrics.intervals import image_values
from captionrl.metrics.scores import parse_metrics
from captionrl.runtime.files import value_digest, write_json
from datamodules.prepared import PreparedData
from experiments.config.metric_keys import MetricKeys
from experiments.evaluation.reward_scores import reward_metrics, score_rewards
from rewards.as_metrics import RewardTerm, score_names, split_off_rewards

MEASURES_FILE = "measures.json"
HEADINGS = {"row", "control", "seeds", "steps", "words", "difference", "verdict", "equal_steps"}

type Values = dict[str, list[np.ndarray]]  # for each score, each run's value for each image


class Captions(NamedTuple):
    """One run's, of the split's images."""

    texts: list[str]
    data: PreparedData
    config: Mapping[str, Any]


@dataclass
class Measures:
    keys: MetricKeys = field(default_factory=MetricKeys)
    rewards: list[RewardTerm] = field(default_factory=list)
    # A study's folder keeps the values, so that a later report shows them without running a user's file.
    read_from: Path | None = None
    save_to: Path | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in HEADINGS.intersection(score_names(self.keys.names())):
            raise UserError(f"A report already has a column called '{name}'. Rename your metric's function.")

    def measure(self, runs: Sequence[Captions], split: str) -> Values:
        """A score that fails is left out with a note, so that hours of training still end in a report."""
        digests = [value_digest([run.data.split_digest(split), run.texts]) for run in runs]
        values = dict(self._stored(digests))
        of_text, rewards = split_off_rewards(self.keys.names(), self.keys.metrics_options)
        wanted: list[str | RewardTerm] = [*of_text, *rewards, *self.rewards]
        for asked in wanted:
            names = score_names([asked]) if isinstance(asked, str) else [asked.name]
            try:
                scores = self._score(asked, runs, split)
            except UserError as error:
                self.notes.append(f"{names[0]} was left out: {error}")
                continue
            self.notes += dict.fromkeys(note for each in scores for note in each.notes if note.startswith(names[0]))
            found = [name for name in names if all(name in each.corpus for each in scores)]
            values |= {name: [image_values(each, name) for each in scores] for name in found}
        if self.save_to and (values or (self.save_to / MEASURES_FILE).exists()):
            lists = {name: dict(zip(digests, map(np.ndarray.tolist, v), strict=True)) for name, v in values.items()}
            write_json(self.save_to / MEASURES_FILE, lists)
        return values

    def _score(self, asked: str | RewardTerm, runs: Sequence[Captions], split: str) -> list[Scores]:
        if isinstance(asked, str):
            images = [runs[0].data.images[image] for image in runs[0].data.split(split)]
            metrics = parse_metrics([asked], options=self.keys.metrics_options)
            references, ids = [image.captions for image in images], [image.id for image in images]
            return [score_captions(run.texts, references, metrics, ids) for run in runs]
        data = runs[0].data  # one vocabulary, one set of features and one network judge every row
        reward = reward_metrics([asked], data, [run.config for run in runs])
        return [score_rewards(reward, run.texts, data, split) for run in runs]

    def _stored(self, digests: Sequence[str]) -> Iterator[tuple[str, list[np.ndarray]]]:
        if not (self.read_from and (path := self.read_from / MEASURES_FILE).exists()):
            return
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged. The same `captionrl ablate` writes it again.") from error
        for name, by_captions in stored.items():
            if all(digest in by_captions for digest in digests):
                yield name, [np.array(by_captions[digest]) for digest in digests]
            else:
                self.notes.append(f"{name} was left out, since the study measured it on other captions.")
