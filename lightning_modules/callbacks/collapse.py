"""Says that RL is collapsing while it runs, before the hours are spent."""

from collections.abc import Iterator

from captionrl.runtime.progress import notice
from lightning_modules.base import StageModule
from lightning_modules.callbacks.curves import Row
from lightning_modules.captioning import CaptioningModule
from lightning_modules.rl.sample_curves import SampleCurves

# Each curve's unhealthy range, and what that means.
SAMPLE_SYMPTOMS = {
    "samples/cut-off": (0.5, 1.0, "{:.0%} of sampled captions run to the length limit"),
    "samples/distinct": (0.0, 0.25, "only {:.0%} of a batch's images get a caption of their own"),
    "samples/bad-endings": (0.5, 1.0, "{:.0%} of sampled captions end in a word such as 'a' or 'with'"),
    "samples/length": (0.0, 1.5, "sampled captions have {:.1f} words"),
}
VALIDATION_SYMPTOMS = {
    "val/bad-endings": (0.5, 1.0, "{:.0%} of validation captions end in a word such as 'a' or 'with'"),
    "val/length": (0.0, 1.5, "validation captions have {:.1f} words"),
}
DISTINCT_KEPT = 0.25  # of the starting model's distinct validation captions
FEW_IMAGES = 16  # a toy model gives so few images one caption without having collapsed
NO_EXPLORATION = 0.1  # nats per sampled token

type Symptoms = Iterator[tuple[str, str]]  # each one's name and description


class CollapseWarning:
    """A listener of `Curves`. It names each symptom once.

    A row's means can hide what its last steps did, and samples can be diverse when the decoded captions are not.
    So it also looks at the `module`'s latest batch and latest validation.
    """

    def __init__(self, name: str, module: StageModule | None = None) -> None:
        self.name, self.named = name, set[str]()
        self.module = module
        self.samples: SampleCurves | None = getattr(module, "sample_curves", None)

    def __call__(self, rows: list[Row]) -> None:
        if not any("samples/distinct" in row for row in rows):  # not RL, or before its first step
            return
        latest = rows[-1]
        start = next((row for row in rows if "val/distinct" in row), {})  # at step 0
        symptoms = self._in_validation(latest, start) if "val/distinct" in latest else self._in_samples(latest)
        for symptom, description in symptoms:
            if symptom not in self.named:
                self.named.add(symptom)
                notice(
                    f"Warning: {self.name} may be collapsing at step {latest['step']}: "
                    f"{description}. Check the rewards, lower optimiser.lr, or train XE for longer."
                )

    def _in_samples(self, row: Row) -> Symptoms:
        yield from _in_range(SAMPLE_SYMPTOMS, row)
        yield from _in_range(SAMPLE_SYMPTOMS, self._latest_batch("samples/distinct"))  # the others are too noisy

    def _in_validation(self, row: Row, start: Row) -> Symptoms:
        """What the starting model already did is not RL's doing, unless the collapse is total."""
        if start["step"] > 0:
            start = {}
        if row["val/length"] == 0:
            yield "val/length", "every validation caption is empty"
            return
        at_start = dict(_in_range(VALIDATION_SYMPTOMS, start))
        yield from (symptom for symptom in _in_range(VALIDATION_SYMPTOMS, row) if start and symptom[0] not in at_start)

        distinct, before = row["val/distinct"], start.get("val/distinct", 0.0)
        if images := self._images_with_one_caption():
            entropy = self._latest_batch("samples/entropy").get("samples/entropy", NO_EXPLORATION)
            if distinct < before or images > FEW_IMAGES or entropy < NO_EXPLORATION:
                yield "val/distinct", f"all {images:,} validation images get the same caption"
        if distinct <= DISTINCT_KEPT * before:
            yield "val/distinct", f"distinct validation captions fell from {before:.0%} to {distinct:.0%}"

    def _images_with_one_caption(self) -> int:
        """The number of validation images, if their references differ and their captions do not."""
        images = list(self.module.captioned.values()) if isinstance(self.module, CaptioningModule) else []
        captions, references = {image.caption for image in images}, {tuple(image.references) for image in images}
        return len(images) if len(captions) == 1 < len(references) else 0

    def _latest_batch(self, curve: str) -> Row:
        return {curve: float(self.samples.latest[curve])} if self.samples and self.samples.latest else {}


def _in_range(symptoms: dict[str, tuple[float, float, str]], row: Row) -> Symptoms:
    for curve, (low, high, meaning) in symptoms.items():
        if curve in row and low <= row[curve] <= high:
            yield curve, meaning.format(row[curve])
