"""The time that a study has left, from the speed of the stages that have run so far."""

import time
from collections.abc import Iterable
from statistics import fmean

from experiments.ablation.design import Task


class Forecast:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._seconds_per_step: dict[Task, float] = {}
        self._started: dict[Task, tuple[float, int]] = {}
        for task in tasks:
            if (result := task.folder.result()) and task.steps:
                self._seconds_per_step[task] = result["seconds"] / task.steps

    def start(self, task: Task) -> None:
        self._started[task] = time.monotonic(), task.folder.steps_done()

    def finish(self, task: Task) -> float:
        """Returns how long it took."""
        self._measure(task)
        return time.monotonic() - self._started.pop(task)[0]

    def seconds_left(self, tasks: Iterable[Task], at_once: int) -> float | None:
        for task in self._started:
            self._measure(task)
        if not self._seconds_per_step:
            return None
        task_seconds = [self._step_seconds(task) * max(0, task.steps - task.folder.steps_done()) for task in tasks]
        return max([sum(task_seconds) / at_once, *task_seconds])

    def _measure(self, task: Task) -> None:
        began, first_step = self._started[task]
        if (steps := task.folder.steps_done() - first_step) > 0:
            self._seconds_per_step[task] = (time.monotonic() - began) / steps

    def _step_seconds(self, task: Task) -> float:
        """Seconds per step, from the same stage with other seeds, else from stages of its kind, else from any stage."""
        known = self._seconds_per_step
        same_stage = [known[other] for other in known if other.stage.name == task.stage.name]
        same_kind = [known[other] for other in known if type(other.stage.config) is type(task.stage.config)]
        return fmean(same_stage or same_kind or known.values())


def readable_time(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
