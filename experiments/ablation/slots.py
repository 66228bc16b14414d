"""Where the stages of a study run: one on each GPU, or one on each core."""

import os
from dataclasses import dataclass

import torch

from captionrl.errors import UserError

MOST_DEFAULT_CPU_JOBS = 8  # each takes over a gigabyte


@dataclass(frozen=True)
class Slot:
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it
    threads: int


def find_slots(jobs: str | None, cpu_only: bool) -> list[Slot]:
    """One slot for each job. On a CPU, several single-threaded stages do more work than one stage on all threads."""
    if jobs is not None and not (jobs.isdecimal() and int(jobs) > 0):
        raise UserError(f"jobs is how many stages train at once, such as jobs=2, and not '{jobs}'.")
    gpus, threads = [] if cpu_only else _visible_gpus(), torch.get_num_threads()
    count = int(jobs) if jobs else len(gpus) or min(threads, MOST_DEFAULT_CPU_JOBS)
    return [Slot(gpus[i % len(gpus)] if gpus else None, max(1, threads // count)) for i in range(count)]


def describe_slots(slots: list[Slot]) -> str:
    gpus, threads = dict.fromkeys(slot.gpu for slot in slots if slot.gpu), slots[0].threads
    where = f"GPU {', '.join(gpus)}" if gpus else f"the CPU with {threads} thread{'s' * (threads > 1)} each"
    return f"{len(slots)} at a time, on {where}"


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in named.split(",")][:count] if named else [str(index) for index in range(count)]
