"""REN beside even credit on the scenes, with a reward that only the colour word decides."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.measure import header, row
from captionrl.checkpoint import Checkpoint
from captionrl.text.special import EOS
from datamodules.sources.scenes import COLOURS
from experiments import Run, train
from experiments.training.folders import StageFolder
from rewards.mix import Rewards
from rewards.rollout import Rollout

TARGET, STEPS = 0.6, 640
SCENES = {"size": "tiny", "scene_count": 480, "trainer.enable_progress_bar": False, "trainer.logger": False}
XE = {"trainer.max_steps": 22}  # enough for sentences, and too few for colours
RL = {
    "rewards.cider": None,
    "baseline": "leave-one-out",
    "sample_dropout": False,
    "optimiser.lr": 3e-4,
    "trainer.max_steps": STEPS,
    "trainer.limit_val_batches": 0,
}
REN = {"ren.gamma": 100}
SENTENCES = ("there are two {} circles on the left", "a picture of one {} square at the top")


def right_colour(rollout: Rollout) -> list[float]:
    """1 if the caption's first colour is the scene's."""
    firsts = (next((word for word in words if word in COLOURS), None) for words in rollout.words)
    return [
        float(bool(first) and first in texts[0].lower())
        for first, texts in zip(firsts, rollout.references, strict=True)
    ]


def to_the_colour(rollout: Rollout, rewards: Rewards, advantages: torch.Tensor) -> torch.Tensor:
    """The credit of someone who knows the reward: all to the first colour, if the caption has one."""
    known = advantages.clone()
    for of_caption, words in zip(known.flatten(0, 1), rollout.words, strict=True):
        if (place := next((place for place, word in enumerate(words) if word in COLOURS), None)) is not None:
            advantage = float(of_caption[place])
            of_caption.zero_()[place] = advantage * (len(words) + 1)
    return known


def steps_to_target(run: Run) -> int | None:
    """To the end of the first 20 steps whose samples earn that much."""
    rows = StageFolder(run.dir).read_curves()
    return next((values["step"] for values in rows if values.get("rl/reward", 0) >= TARGET), None)


@torch.no_grad()
def colour_weight(run: Run) -> float:
    """Of the colour word, over its caption's mean."""
    model, shares = Checkpoint.load(run.dir), []
    ids = {model.vocabulary.token(token): token for token in range(len(model.vocabulary))}
    for sentence, colour in ((sentence, colour) for sentence in SENTENCES for colour in COLOURS):
        words = sentence.format(colour).split()
        weights = model.networks["ren"](torch.tensor([[*map(ids.get, words), EOS]]))[0].sigmoid()
        shares.append(float(weights[words.index(colour)] / weights.mean()))
    return fmean(shares)


def task(seed: int, runs_dir: Path) -> dict[str, Any]:
    """The keys of `rl-scst`. Its starting model is trained here."""
    shared = SCENES | {"seed": seed, "runs_dir": str(runs_dir)}
    return shared | RL | {"start_from": str(train("pretrain-xe", shared | XE).dir), "rewards.colour.use": right_colour}


def main() -> None:
    print(f"Steps to a reward of {TARGET}, within {STEPS}:")
    header("seed", "even credit", "REN", "all credit to the colour", "REN's weight of the colour")
    with tempfile.TemporaryDirectory() as runs:
        for seed in range(3):
            keys = task(seed, Path(runs))
            even, ren, known = (train("rl-scst", keys | credit) for credit in ({}, REN, {"credit": to_the_colour}))
            row(seed, *(steps_to_target(run) or "more" for run in (even, ren, known)), f"{colour_weight(ren):.1f}")


if __name__ == "__main__":
    main()
