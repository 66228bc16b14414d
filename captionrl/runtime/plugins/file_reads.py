"""Notices which files a user's code opens, through Python's audit events."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

from captionrl.runtime.plugins.code_digest import OWN_PACKAGES

USER_MODULE = "__captionrl_plugin__"  # a name in the globals of every module that counts as the user's code
SYSTEM_FOLDERS = ("/proc", "/sys", "/etc", "/run/systemd", "/usr/lib", "/usr/share/zoneinfo")
_EVENTS = {"open", "os.rename", "os.remove", "shutil.rmtree", "_thread.start_joinable_thread"}


class Access(NamedTuple):
    path: Path  # absolute
    relative: bool  # the code gave a path relative to the working folder
    written: bool  # or removed


type Listener = Callable[[Access], None]


class _ThreadState(threading.local):
    watched = False
    busy = False  # a listener is running, and the files that it opens are ours


_state = _ThreadState()
_listeners: list[Listener] = []
_users_threads: WeakSet[threading.Thread] = WeakSet()


@cache
def listen_always(listener: Listener) -> None:
    _listeners.append(listener)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def watched() -> Iterator[None]:
    """Treat what runs inside as the user's code, like the functions of a USER_MODULE and threads that either starts."""
    _install()
    before, _state.watched = _state.watched, True
    try:
        yield
    finally:
        _state.watched = before


def stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes when the file does, even if its mtime is restored. None for a missing file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_library(path: str | Path) -> bool:
    """Whether the file belongs to the system, to Python, to an installed package or to us."""
    return os.fspath(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    ours = [Path(__file__).parents[3] / package for package in OWN_PACKAGES]
    folders: tuple[str | Path, ...] = (*SYSTEM_FOLDERS, *installed, *ours)
    return tuple({f"{spelling}{os.sep}" for folder in folders for spelling in (folder, Path(folder).resolve())})


@cache
def _install() -> None:
    """A hook can never be removed, so a process gets it only once it runs a user's code."""
    _library_folders()
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _listeners or _state.busy or not _in_users_code():
        return
    _state.busy = True
    try:
        if event == "open":
            # Skip file descriptors, whose files were reported when they were opened. Skip folders too: `tempfile`
            # reports only the folder that it writes in.
            if not isinstance(file := arguments[0], int) and not Path(os.fsdecode(file)).is_dir():
                _report(file, written=_opens_for_writing(arguments[2]))
        elif event == "_thread.start_joinable_thread":
            if isinstance(thread := getattr(arguments[0], "__self__", None), threading.Thread):
                _users_threads.add(thread)
        elif event == "os.rename":
            _report(arguments[1], written=True)
        elif arguments[1] in (None, -1):  # otherwise the name is relative to an open folder
            _report(arguments[0], written=True)
    finally:
        _state.busy = False


def _opens_for_writing(flags: int) -> bool:
    """Mode `r+` does not count, because some libraries use it for data that they only read."""
    return bool(flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND))


def _in_users_code() -> bool:
    if _state.watched or threading.current_thread() in _users_threads:
        return True
    frame: FrameType | None = sys._getframe()
    while frame and USER_MODULE not in frame.f_globals:
        frame = frame.f_back
    return frame is not None


def _report(file: Any, written: bool) -> None:
    name = os.fsdecode(file)
    if "__pycache__" in name:  # an imported module counts by its source
        if written:
            return
        with suppress(ValueError):
            name = source_from_cache(name)
    path = Path(name).absolute()
    if name.startswith("<") or is_library(path):  # a traceback looks for sources such as <string>
        return
    if written or path.is_file() or not os.path.lexists(path):  # no pipe or device
        for listener in list(_listeners):
            listener(Access(path, not Path(name).is_absolute(), written))
