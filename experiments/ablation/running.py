"""Training a planned study and writing its report."""

import os
from pathlib import Path
from typing import NamedTuple

from captionrl.errors import UserError
from captionrl.runtime.progress import notice
from experiments.ablation.command import describe_plan
from experiments.ablation.design import Design
from experiments.ablation.record import StudyRecord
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
    StudyRecord.of(design, {}).save(design.folder)
    notice(f"The logs and the report go to {design.folder}")
    scheduler = Scheduler(design, slots)
    if not scheduler.run(wait_for_others="SLURM_ARRAY_TASK_ID" not in os.environ):
        notice("Other tasks are training the stages that are left. The last to finish writes the report.")
        return None
    record = StudyRecord.of(design, scheduler.failures)
    record.save(design.folder)
    return FinishedStudy(design.folder, record, report_study(design, record))
