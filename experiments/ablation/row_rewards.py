"""The rewards that a study is about, which its report measures on every row."""

from experiments.ablation.design import Design
from experiments.config.schema import RlConfig
from rewards.as_metrics import RewardTerm
from rewards.registry import PAPER_REWARDS

WAYS_TO_CIDER = (*PAPER_REWARDS, "bleu", "rouge")  # these are judged by the usual scores


def rewards_of_rows(design: Design) -> list[RewardTerm]:
    """Each once, however many rows have it and at whichever weight. One that failed in training is not run again."""
    terms: list[RewardTerm] = []
    for row, tasks in design.runs.items():
        config = next(iter(tasks.values())).stage.config
        if not (isinstance(config, RlConfig) and any(task.is_trained() for task in tasks.values())):
            continue
        for name, use, settings in config.reward_terms():
            known = [(term.use, term.settings.options, term.settings.clip()) for term in terms]
            if use not in WAYS_TO_CIDER and (use, settings.options, settings.clip()) not in known:
                is_taken = any(term.name == f"reward/{name}" for term in terms)
                terms.append(RewardTerm(f"reward/{name}" + f" of {row}" * is_taken, use, settings))
    return terms
