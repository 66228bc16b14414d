"""A total collapse is named wherever it shows, and a healthy run is left alone."""

import pytest
import torch
from torch import nn

from captionrl.text.special import EOS, PAD
from captionrl.text.vocabulary import Vocabulary
from lightning_modules.callbacks.collapse import CollapseWarning
from lightning_modules.captioning import Captioned, CaptioningModule
from lightning_modules.rl import sample_curves
from lightning_modules.rl.sample_curves import SampleCurves
from tests import parts
from tests.parts import A, B, C, D

VOCABULARY = Vocabulary(["dog", "cat", "runs", "naps"])
VARIED = [f"dog number {number}" for number in range(40)]
SAME = ["a dog runs"] * 40


def samples(captions, entropy=1.0):
    tokens = torch.tensor(captions)[:, None]
    return parts.rollout(tokens, parts.batch([[caption] for caption in captions]), log_probs=-entropy * (tokens != PAD))


class Stage(CaptioningModule):
    """Gives the warning the rows that `Curves` would."""

    def __init__(self):
        nn.Module.__init__(self)
        self.sample_curves, self.rows, self.step = SampleCurves(VOCABULARY), [], 0
        self.warn = CollapseWarning("rl", self)

    def validate(self, captions):
        self.captioned = {n: Captioned(n, caption, [f"reference {n}"]) for n, caption in enumerate(captions)}
        length = sum(len(caption.split()) for caption in captions) / len(captions)
        self.write({"val/distinct": len(set(captions)) / len(captions), "val/length": length})

    def train_until(self, last_batch):
        """The row's means are healthy, whatever its last batch was."""
        self.step += 20
        self.sample_curves(last_batch)
        self.write({"samples/distinct": 0.9, "samples/length": 9.0})

    def write(self, values):
        self.rows.append({"step": self.step, **values})
        self.warn(self.rows)


DIVERSE = samples([[A, C, EOS], [B, D, EOS]])


@pytest.mark.parametrize(
    ("start", "last_batch", "end", "warning"),
    [
        (VARIED[:2], DIVERSE, SAME[:2], "all 2 validation images get the same caption"),
        (SAME, DIVERSE, SAME, "all 40 validation images get the same caption"),
        (SAME[:8], samples([[A, C, EOS]], entropy=0), SAME[:8], "all 8 validation images get the same caption"),
        (VARIED, DIVERSE, VARIED[:4] * 10, "fell from 100% to 10%"),
        (SAME[:1], DIVERSE, [""], "every validation caption is empty"),
        (VARIED, DIVERSE, [str(number) for number in range(40)], "validation captions have 1.0 words"),
        (VARIED, samples([[A, C, EOS]] * 8), VARIED, "only 12% of a batch's images"),
        (VARIED, DIVERSE, VARIED[:20] * 2, None),
        (VARIED[:4] * 10, DIVERSE, VARIED[:3] * 13, None),  # the data has few kinds of image
        (SAME[:8], DIVERSE, SAME[:8], None),  # a toy model, no worse than it began
        (VARIED[:1], samples([[A, C, EOS]], entropy=0), SAME[:1], None),
    ],
)
def test_what_counts_as_a_collapse(capsys, start, last_batch, end, warning):
    stage = Stage()
    stage.validate(start)
    assert capsys.readouterr().err == ""
    for _ in range(2):
        stage.train_until(last_batch)
        stage.validate(end)
    lines = capsys.readouterr().err.splitlines()
    assert [warning in line and "at step 20" in line for line in lines] == ([True] if warning else [])


def test_distinct_samples_are_counted_over_the_ranks(monkeypatch):
    of_ranks = []

    def gather(rows, *_):
        of_ranks.append(rows)
        return torch.cat(of_ranks)

    monkeypatch.setattr(sample_curves, "gather_rows", gather)
    for caption in ([A, C, EOS], [C, A, EOS], [A, C, EOS, PAD], [A, C, EOS, PAD, PAD]):
        curves = SampleCurves(VOCABULARY)(samples([caption]))
    assert curves["samples/distinct"] == 0.5
