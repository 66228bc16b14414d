"""The command line."""

lazy from experiments.cli.commands import main

__all__ = ["main"]
