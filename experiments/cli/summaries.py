"""What the commands print."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from experiments.tables import table
lazy from experiments.scoring import FileScores
lazy from experiments.training.builder import own_decoder  # `captionrl score` has no use for Lightning
lazy from experiments.training.runner import Outcome

TRAINING_COLUMNS = ("BLEU-4", "ROUGE-L", "CIDEr", "length", "distinct", "bad-endings", "repeats")
EXAMPLES_SHOWN = 4


def score_table(scores: Mapping[str, float]) -> str:
    return table([(name, f"{value:.4f}") for name, value in scores.items()])


def comparison_table(scores: FileScores) -> str:
    rows = [["", "first", "second", "difference", "95% interval", "p"]]
    for name, value in scores.corpus.items():
        row = [name, f"{value:.4f}", f"{scores.against[name]:.4f}" if name in scores.against else "", "", "", ""]
        if gap := scores.comparison.get(name):
            row[3:] = f"{gap.difference:+.4f}", f"{gap.low:+.4f} to {gap.high:+.4f}", f"{gap.p:.3f}"
        rows.append(row)
    return table(rows)


def search_summary(found: Mapping[str, Any]) -> str:
    best, heading = found["best"], [*found["best"]["keys"], f"val {found['monitor']}"]
    rows = [[*map(str, trial["keys"].values()), f"{trial['score']:.3f}"] for trial in found["trials"]]
    keys = shlex.join(f"{key}={value}" for key, value in best["keys"].items())
    return f"{table([heading, *rows])}\n\nThe best is {keys}, in {best['dir']}"


def training_summary(recipe: str, outcomes: Sequence[Outcome]) -> str:
    captioners = [outcome for outcome in outcomes if "CIDEr" in outcome.result["val"]]
    parts = []
    if captioners:
        rows = [[each.stage.name, *(each.result["val"][name] for name in TRAINING_COLUMNS)] for each in captioners]
        parts.append(table([["validation", *TRAINING_COLUMNS], *rows]))
    for outcome in outcomes:
        if "recall" in outcome.result["val"]:
            recalls = [(name, value) for name, value in outcome.result["val"].items() if name != "recall"]
            parts.append(table([(outcome.stage.name, "validation"), *recalls]))
    for outcome in outcomes:
        if rewards := outcome.result.get("val_rewards"):
            parts.append(f"{outcome.stage.name} chose its model by the validation reward: {rewards['reward']:.3f}.")
    last = outcomes[-1]
    if examples := last.result["examples"][:EXAMPLES_SHOWN]:
        lines = (f"{e['image_id']}: {e['caption']}\n  reference: {e['references'][0]}" for e in examples)
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, _next_steps(recipe, last)])


def _next_steps(recipe: str, last: Outcome) -> str:
    """Commands that work as printed."""
    # make runs the command by its path, in an environment that is not active.
    by_path = sys.argv[0].endswith("captionrl") and not shutil.which("captionrl")
    program, folder = shlex.quote(sys.argv[0] if by_path else "captionrl"), shlex.quote(str(last.folder.path))
    steps = [f"The model is in {folder}"]
    if "CIDEr" in last.result["val"]:
        keys = f" {shlex.quote(f'decoder={decoder}')}" if (decoder := own_decoder(last.stage)) else ""
        steps += [f"  {program} evaluate {folder}{keys}", f"  {program} caption {folder} PHOTO_OR_FOLDER{keys}"]
    if last.stage.config.data == "scenes":
        steps += ["On real images:", f"  {program} train {shlex.quote(recipe)} data=flickr8k size=small"]
        if recipe.startswith(("rl-", "pretrain-")) and "." not in recipe:
            steps.append(f'  or, in a clone: make {recipe} DATA=flickr8k ARGS="size=small"')
    return "\n".join(steps)
