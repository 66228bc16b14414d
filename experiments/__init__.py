"""Recipes, studies and reports, from Python and from the command line."""

from experiments.hidden_packages import refuse_hidden_packages
lazy from experiments.api import Run, ablate, build, evaluate, export, train

__all__ = ["Run", "ablate", "build", "evaluate", "export", "train"]

refuse_hidden_packages()
