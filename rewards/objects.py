"""A penalty on each word that names an object which no reference supports."""

from captionrl.metrics.objects import ObjectWords
from rewards.rollout import Rollout


class ObjectReward:
    def __init__(self, words: str | None = None) -> None:
        self.objects = ObjectWords(words)

    def __call__(self, rollout: Rollout) -> list[list[float]]:
        return list(map(self._penalties, rollout.words, rollout.references, strict=True))

    def _penalties(self, words: list[str], references: list[str]) -> list[float]:
        supported, penalties = self.objects.in_references(references), [0.0] * len(words)
        for mention in self.objects.mentions(words):
            penalties[mention.position] -= mention.name not in supported
        return penalties
