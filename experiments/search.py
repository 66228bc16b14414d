"""Searching for settings with Optuna. It sees only validation scores, so the test images stay fair."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

lazy import optuna

from captionrl.errors import UserError
from captionrl.metrics.scores import LOWER_IS_BETTER
from captionrl.runtime.progress import notice
from captionrl.runtime.settings import require_range
from experiments.config.keys import Typed, apply, type_of
from experiments.config.plan import SHARED_KEYS, Stage, plan
from experiments.config.recipe import Recipe
from experiments.config.schema import CaptionerConfig
from experiments.training.runner import Runner
from lightning_modules.rl.settings import REWARD

NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
RANGE, CHOICE = re.compile(rf"(log:)?({NUMBER})\.\.({NUMBER})"), "one-of:"
RANDOM_TRIALS = 6  # before the sampler starts to learn from their scores


@dataclass
class SearchKeys:
    trials: int = 20

    def __post_init__(self) -> None:
        require_range(self, "trials", low=1, high=10_000)


def search_settings(recipe: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each trial is a stage. The sampler is seeded, so the same command finds its finished trials and goes on."""
    if not importlib.util.find_spec("optuna"):
        raise UserError("Searching needs Optuna. Install it with: pip install optuna")
    given = dict(overrides)
    trials = apply(SearchKeys, {"trials": given.pop("trials")} if "trials" in given else {}).trials
    space = {key: found for key, value in given.items() if (found := _distribution(key, str(value)))}
    if not space:
        raise UserError("Give a key a range to search, such as optimiser.lr=log:1e-5..1e-3 or baseline=one-of:a,b.")
    fixed = {key: value for key, value in given.items() if key not in space}
    target = Recipe.find(recipe)

    def stages_of(values: Mapping[str, Any]) -> list[Stage]:
        """A searched key is for the last stage if that has it, so that all trials share the earlier ones."""
        of_last = {key for key in values if type_of(target.schema(), key) and key not in SHARED_KEYS}
        return plan(recipe, fixed | {f"{target.name}." * (key in of_last) + key: Typed(values[key]) for key in values})

    first = {key: _ends(each)[0] for key, each in space.items()}
    planned = [stages_of(first | {key: end}) for key, each in space.items() for end in _ends(each)]  # checks them
    config = planned[0][-1].config
    if not isinstance(config, CaptionerConfig):
        raise UserError(f"{recipe} trains no captioner.")
    monitor, optimum = config.monitored(), min if config.monitored() in LOWER_IS_BETTER else max
    if monitor.startswith(REWARD) and any("rewards." in key for key in space):
        raise UserError(f"The trials would change the {monitor} that judges them. Name another score: monitor=CIDEr")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=config.seed, n_startup_trials=RANDOM_TRIALS)
    study, done = optuna.create_study(sampler=sampler, direction="minimize" if optimum is min else "maximize"), []
    for number in range(1, trials + 1):
        trial = study.ask(space)
        values = {key: _rounded(v, space[key]) if isinstance(v, float) else v for key, v in trial.params.items()}
        try:
            last = Runner(stages_of(values)).run()[-1]
        except UserError as error:
            if "diverged" not in str(error):
                raise
            notice(f"Trial {number} of {trials}: {error}")
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            continue
        if (score := (last.result["val"] | last.result.get("val_rewards", {})).get(monitor)) is None:
            raise UserError("A search chooses by validation, which trainer.limit_val_batches has switched off.")
        study.tell(trial, score)
        done.append({"keys": values, "score": score, "dir": str(last.folder.path.absolute())})
        notice(f"Trial {number} of {trials}: val {monitor} {score:.3f}")
    if not done:
        raise UserError("Every trial diverged. Search lower values of optimiser.lr.")
    return {"monitor": monitor, "best": optimum(done, key=lambda each: each["score"]), "trials": done}


def _distribution(key: str, text: str) -> Any:
    if text.startswith(CHOICE):
        return optuna.distributions.CategoricalDistribution(text.removeprefix(CHOICE).split(","))
    if not (found := RANGE.fullmatch(text)):
        return None
    log, low, high = found.groups()
    try:
        if re.search("[.e]", low + high):
            return optuna.distributions.FloatDistribution(float(low), float(high), log=bool(log))
        return optuna.distributions.IntDistribution(int(low), int(high), log=bool(log))
    except ValueError as error:
        raise UserError(f"Bad range for {key}: {error}") from error


def _rounded(value: float, distribution: Any) -> float:
    """To three digits, or as many more as it takes to stay in the range and within a hundredth of its width."""
    low, high = distribution.low, distribution.high
    roundings = (float(f"{value:.{digits}g}") for digits in range(3, 18))
    return next((each for each in roundings if low <= each <= high and abs(each - value) <= (high - low) / 100), value)


def _ends(distribution: Any) -> list[Any]:
    """The values that show whether the key takes them all."""
    return list(getattr(distribution, "choices", None) or (distribution.low, distribution.high))
