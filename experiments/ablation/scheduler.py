"""Keeps every slot busy with a stage whose inputs are ready.

Several copies of the command, as in a SLURM array, share the work through locks in runs_dir. A stage that is locked is
skipped, and never waited for while another is ready.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
from filelock import BaseFileLock, Timeout

from captionrl.errors import UserError
from captionrl.runtime import termination
from captionrl.runtime.progress import SECONDS_BETWEEN_LOG_LINES, notice
from experiments.ablation.design import Design, Task
from experiments.ablation.forecast import Forecast, readable_time
from experiments.ablation.processes import Job, start_server
from experiments.ablation.slots import Slot
from experiments.ablation.work import extract_features, train_and_caption
from experiments.training.folders import stage_lock

POLL_SECONDS = 1


@dataclass
class _Running:
    job: Job
    slot: Slot
    claim: BaseFileLock


class Scheduler:
    def __init__(self, design: Design, slots: list[Slot]) -> None:
        self.design, self.slots = design, slots
        self.waiting = [task for task in design.tasks.values() if not task.is_done()]
        self.running: dict[Task, _Running] = {}
        self.failures: dict[Task, str] = {}
        self.forecast = Forecast(design.tasks.values())
        self.last_report_time = time.monotonic()

    def run(self, wait_for_others: bool) -> bool:
        """Returns True when the study is over, or False if other copies of the command are training its last stages."""
        self._extract_features()
        try:
            while self.waiting or self.running:
                running_elsewhere = self._start_what_is_ready()
                if not (self.running or wait_for_others) and self.waiting and all(map(self._is_claimed, self.waiting)):
                    return False
                if self.waiting or self.running:
                    self._wait(running_elsewhere)
        finally:
            self._stop_all()
        return True

    def _extract_features(self) -> None:
        """Extracts features once, before any stage. If that fails, rows with other data or encoders still run."""
        failure = None
        for data in dict.fromkeys(task.data for task in self.waiting):
            tasks = [task for task in self.waiting if task.data == data]
            whole_machine = Slot(self.slots[0].gpu, torch.get_num_threads())
            start_server()  # now, since another copy of the command may hold the lock for long
            with stage_lock(self.design.runs_dir, f"features-{data[:12]}"):
                job = Job(partial(extract_features, [task.stage for task in tasks]), whole_machine, log=None)
                try:
                    failure = job.failure()
                finally:
                    job.stop()
            if failure:
                self.failures |= dict.fromkeys(tasks, failure)
                self.waiting = [task for task in self.waiting if task.data != data]
        if failure and len(self.failures) == len(self.design.tasks):
            raise UserError(failure)

    def _start_what_is_ready(self) -> int:
        """Returns how many stages other commands were found to be training."""
        running_elsewhere = 0
        for task in list(self.waiting):
            busy = [running_task.slot for running_task in self.running.values()]
            free = [slot for slot in self.slots if busy.count(slot) < self.slots.count(slot)]
            if failed := [needed for needed in task.inputs if needed in self.failures and not needed.is_trained()]:
                self.waiting.remove(task)
                self.failures[task] = f"It needs {failed[0].stage.name}, which failed: {self.failures[failed[0]]}"
            elif task.is_done():
                self.waiting.remove(task)
            elif free and not any(map(self._still_needs_training, task.inputs)):
                if claim := self._claim(task):
                    self.waiting.remove(task)
                    self.forecast.start(task)
                    job = Job(partial(train_and_caption, task), free[0], self.log(task))
                    self.running[task] = _Running(job, free[0], claim)
                else:
                    running_elsewhere += 1
        return running_elsewhere

    def _still_needs_training(self, task: Task) -> bool:
        """A task that is trained and only has captions left to write does not block the tasks that need it."""
        return (task in self.waiting or task in self.running) and not task.is_trained()

    def _claim(self, task: Task) -> BaseFileLock | None:
        """Reserves the task for this command, or returns None if another process has it.

        The stage's own lock is taken later, by the process that trains it. The claim also covers the time until then.
        """
        claim = self._claim_lock(task)
        try:
            claim.acquire(0)
            with stage_lock(self.design.runs_dir, task.key).acquire(0):  # `train` or another study may have it
                return claim
        except Timeout:
            claim.release()
            return None

    def _claim_lock(self, task: Task) -> BaseFileLock:
        return stage_lock(self.design.runs_dir, f"{task.key}.{self.design.folder.name}")

    def _is_claimed(self, task: Task) -> bool:
        """Whether another copy of this command has the task. Only such a copy would write this study's report."""
        with suppress(Timeout), self._claim_lock(task).acquire(0):
            return False
        return True

    def _wait(self, running_elsewhere: int) -> None:
        ended = wait([running_task.job.ending for running_task in self.running.values()], POLL_SECONDS)
        for task in [task for task, running_task in self.running.items() if running_task.job.ending in ended]:
            running = self.running.pop(task)
            try:
                failure = running.job.failure()
            finally:
                running.claim.release()
            took = readable_time(self.forecast.finish(task))
            if failure:
                self.failures[task] = failure
                self._say(f"{task.label} failed: {failure}\n  Its log is {self.log(task)}", running_elsewhere)
            else:
                self._say(f"{task.label}: done in {took}", running_elsewhere)
        if time.monotonic() - self.last_report_time > SECONDS_BETWEEN_LOG_LINES:
            states = [f"{task.label}: step {task.folder.steps_done():,} of {task.steps:,}" for task in self.running]
            self._say("; ".join(states) or "Waiting for stages that another command is training", running_elsewhere)

    def _say(self, message: str, running_elsewhere: int) -> None:
        left, total = [*self.waiting, *self.running], len(self.design.tasks)
        seconds = self.forecast.seconds_left(left, len(self.slots) + running_elsewhere) if left else None
        time_left = "" if seconds is None else f", about {readable_time(seconds)} left"
        notice(f"[{total - len(left)}/{total}{time_left}] {message}")
        self.last_report_time = time.monotonic()

    def _stop_all(self) -> None:
        for running_task in self.running.values():
            running_task.job.stop()
        for running_task in self.running.values():
            with suppress(termination.Terminated):
                running_task.job.failure()
            running_task.claim.release()

    def log(self, task: Task) -> Path:
        return self.design.folder / "logs" / f"{task.stage.name}-{task.key}.log"
