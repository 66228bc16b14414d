"""Training a planned study and writing its report."""

import os
from pathlib import Path
from typing import NamedTuple

from captionrl.errors import UserError
from captionrl.runtime.in_use import InUse
from captionrl.runtime.progress import notice
from datamodules.annotations.entries import count
from experiments.ablation.command import describe_plan
from experiments.ablation.design import Design
from experiments.ablation.record import RECORD_FILE, StudyRecord
from experiments.ablation.scheduler import Scheduler
from experiments.ablation.slots import Slot
from experiments.report.command import report_study
from experiments.report.results import Results


class FinishedStudy(NamedTuple):
    folder: Path
    record: StudyRecord
    results: Results

    def require_no_failure(self) -> None:
        if failed := [row.name for row in self.record.rows if any(run.failure for run in row.runs)]:
            raise UserError(f"These rows failed: {', '.join(failed)}. The same command tries them again.")


def run_study(design: Design, slots: list[Slot]) -> FinishedStudy | None:
    """Returns None in a task of a SLURM array that has nothing left to start, so that it gives its GPU back."""
    notice(describe_plan(design, slots))
    notice(f"The logs and the report go to {design.folder}")
    while True:
        StudyRecord.of(design, {}).save(design.folder)
        _mark = InUse(design.folder / RECORD_FILE)
        scheduler = Scheduler(design, slots)
        if not scheduler.run(wait_for_others="SLURM_ARRAY_TASK_ID" not in os.environ):
            notice("Other tasks are training the stages that are left. The last to finish writes the report.")
            return None
        record = StudyRecord.of(design, scheduler.failures)
        record.save(design.folder)
        _mark = InUse(design.folder / RECORD_FILE)  # a new file
        results = report_study(design, record)
        if scheduler.failures or not _needs_another_seed(design, results):
            return FinishedStudy(design.folder, record, results)
        design.add_seed(max(design.seeds) + 1)


def _needs_another_seed(design: Design, results: Results) -> bool:
    precision = design.study.precision
    if not precision.resolution or len(design.seeds) >= precision.max_seeds:
        return False
    if unresolved := results.unresolved():
        notice(f"Adding a seed, since {count(len(unresolved), 'interval')} may be wider than ±{precision.resolution}.")
    return bool(unresolved)
