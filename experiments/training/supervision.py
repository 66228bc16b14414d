"""How a command ends: with one message and one exit status, on every rank.

A rank that fails alone cannot tell the others through a collective, since they wait in a different one. So it writes
to the process group's key-value store, which a thread on each rank watches.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

lazy import torch.distributed as dist
lazy from lightning_fabric import Fabric

from captionrl.errors import UserError
from captionrl.runtime import termination
from captionrl.runtime.progress import notice

LAUNCHER_PID = "CAPTIONRL_LAUNCHER_PID"
SECONDS_TO_WAIT_FOR_RANKS = 3
SHOW_CURSOR = "\x1b[?25h"


class Supervisor:
    current: Supervisor | None = None

    def __init__(self) -> None:
        self.launcher = int(os.environ.pop(LAUNCHER_PID, 0))
        self.store: Any = None
        self.finished = threading.Event()
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        if self.launcher:
            self.watcher.start()

    def launch(self, fabric: Fabric) -> None:
        os.environ[LAUNCHER_PID] = str(os.getpid())  # only the ranks that start now inherit it
        try:
            fabric.launch()
        finally:
            del os.environ[LAUNCHER_PID]
        if fabric.world_size > 1 and self.store is None:
            self.fabric, group = fabric, dist.group.WORLD
            assert group is not None
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
            self.store = dist.PrefixStore(f"captionrl/{attempt}", group.get_group_store().clone())
            if not self.launcher:
                self.watcher.start()

    def succeed(self) -> None:
        if self.store is not None:
            self.fabric.barrier()  # rank 0 may yet fail to write a result
            self.finished.set()
            self.watcher.join()
            self.fabric.barrier()  # the store goes with rank 0, so nobody may be watching it
            dist.destroy_process_group()

    def fail(self, error: BaseException) -> NoReturn:
        if self.store is None:
            if not isinstance(error, UserError | OSError | SystemExit):
                raise error
            sys.exit(_report(error))
        with suppress(RuntimeError):  # rank 0 has gone, as the watcher will find
            if self.store.add("failures", 1) == 1:  # later ones are consequences of the first
                self.store.set("status", str(_report(error)))
        self.watcher.join()
        sys.exit(1)

    def _watch(self) -> None:
        status = 1
        with suppress(RuntimeError):
            while self.store is None or not self.store.check(["status"]):
                if self.finished.wait(0.1):
                    return
                if self.launcher and os.getppid() != self.launcher:
                    _exit_now(status)
            status = int(self.store.get("status"))
            # Rank 0 leaves with the others: sooner takes the store away, and later Lightning would SIGKILL it.
            if self.fabric.is_global_zero:
                self.store.set("leave", "")
                _wait_until(lambda: self.store.add("left", 0) == self.fabric.world_size - 1)
            else:
                _wait_until(lambda: self.store.check(["leave"]))
                self.store.add("left", 1)
        _exit_now(status)


@contextmanager
def supervised() -> Iterator[None]:
    supervisor = Supervisor.current = Supervisor()
    earlier_handler = signal.signal(signal.SIGTERM, termination.on_sigterm)
    try:
        try:
            yield
        except SystemExit as ending:
            if not ending.code:
                supervisor.succeed()
            raise
        supervisor.succeed()
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if isinstance(error, SystemExit) and not error.code:
            raise
        supervisor.fail(error)
    finally:
        Supervisor.current = None
        if not termination.requested.is_set():  # a second SIGTERM must not change the status
            signal.signal(signal.SIGTERM, earlier_handler)


def _report(error: BaseException) -> int:
    """Says what happened, and returns the exit status."""
    if isinstance(error, termination.Terminated):
        notice("Stopped by SIGTERM. The same command continues from here.")
    if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):  # Lightning's exit(1)
        notice("Stopped by Ctrl-C. The same command continues from the last save.")
        return 128 + signal.SIGINT
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    if isinstance(error, UserError | SystemExit):
        notice(f"Error: {error}")
    elif isinstance(error, OSError):  # a full disk, a read-only folder
        notice(f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
    else:
        traceback.print_exception(error)
    return 1


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_RANKS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _exit_now(status: int) -> NoReturn:
    """The main thread may be waiting in a collective that will never finish."""
    with suppress(OSError):
        print(SHOW_CURSOR * os.isatty(2), end="", file=sys.stderr, flush=True)  # a progress bar hides it
    for loader_worker in multiprocessing.active_children():
        loader_worker.kill()
    os._exit(status)
