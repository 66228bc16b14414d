"""Each piece of a study runs in a process of its own, so that a crash or a lack of memory ends nothing else."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch

import captionrl
from captionrl.errors import UserError
from captionrl.runtime import termination
from captionrl.runtime.allocator import keep_freed_memory
from captionrl.runtime.plugins.parts import given_objects, restore
from experiments.ablation.slots import Slot

# Imported once, by a server that every process then forks from.
PRELOAD = ["experiments.ablation.work", "experiments.ablation.processes", "experiments.cli.commands", "torch._dynamo"]


def start_server() -> Any:
    """Returns at once, while the server does its imports."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(PRELOAD)
    with _own_packages_first():
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextmanager
def _own_packages_first() -> Iterator[None]:
    """The server searches the working folder and then our `sys.path`. A user's `experiments/` may lie in either."""
    search_path, environment = sys.path.copy(), os.environ.copy()
    sys.path.insert(0, str(Path(captionrl.__file__).parents[1]))
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        sys.path[:] = search_path
        del os.environ["PYTHONSAFEPATH"]
        os.environ.update(environment)


@contextmanager
def _without_main_module() -> Iterator[None]:
    """A new process would run the user's script again, and a script's call of `ablate` with it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Job:
    """Calls `work` on a slot. What it prints goes to `log`, or without one to the terminal."""

    def __init__(self, work: Callable[[], None], slot: Slot, log: Path | None) -> None:
        context = start_server()
        self.ending, sender = context.Pipe(duplex=False)  # readable once the process has ended, however it did
        # cloudpickle sends the functions of a script or a notebook by value, so the process need not import that.
        pickled = cloudpickle.dumps((work, given_objects(repr(work))))
        self.process = context.Process(target=_main, args=(pickled, slot, log, dict(os.environ), sender))
        with _without_main_module():
            self.process.start()
        sender.close()

    def stop(self) -> None:
        """A stage saves first."""
        self.process.terminate()

    def failure(self) -> str | None:
        """Waits for the end. Raises Terminated if the process was told to stop."""
        try:
            outcome = self.ending.recv()
        except EOFError:
            self.process.join()
            status = self.process.exitcode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            outcome = termination.TERMINATED if status == -signal.SIGTERM else f"Its process ended abruptly ({cause})."
        self.process.join()
        self.ending.close()
        if outcome == termination.TERMINATED:
            raise termination.Terminated
        return None if outcome is None else str(outcome)


def _main(pickled: bytes, slot: Slot, log: Path | None, environment: dict[str, str], end: Connection) -> None:
    gc.freeze()  # a collection would copy every page of the server's imports into this process
    outcome: str | int | None = None
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches it as the command's SIGTERM, so that it saves
        signal.signal(signal.SIGTERM, termination.on_sigterm)
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        _settle(slot, log, environment)
        work, users_objects = cloudpickle.loads(pickled)
        restore(users_objects)
        work()
    except termination.Terminated:
        outcome = termination.TERMINATED
    except (Exception, SystemExit) as error:
        expected = isinstance(error, UserError | OSError)
        outcome = str(error) if expected else f"{type(error).__name__}: {error}"
        if log or not expected:
            traceback.print_exc(limit=0 if expected else None, chain=not expected)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):  # the command has been killed
        end.send(outcome)


def _settle(slot: Slot, log: Path | None, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment | ({"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {}))
    torch.set_num_threads(slot.threads)
    keep_freed_memory()
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            os.dup2(file.fileno(), 2)
    os.dup2(2, 1)


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
