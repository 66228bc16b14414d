"""Parts named in a recipe: a built-in name, `path/to/file.py:name`, or an object that was given from Python."""

import copy
import hashlib
import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from captionrl.errors import UserError, unknown
from captionrl.networks.base import Network
from captionrl.runtime.files import value_digest
from captionrl.runtime.plugins.file_reads import is_library, watched
from captionrl.runtime.plugins.importing import Plugin, read_sources
from captionrl.runtime.plugins.object_digest import object_digest
from captionrl.runtime.precision import full_precision

FROM_PYTHON = "python:"  # then the object's digest and its name
_given: dict[str, Any] = {}  # settings hold only text, so they name an object by its key in here


def register(part: object) -> str:
    """The text that stands for the object in settings. It changes when the object's code or data does."""
    named = part.func if isinstance(part, partial) else part
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
    use = f"{FROM_PYTHON}{object_digest(part)[:16]}:{name}"
    _given[use] = part
    return use


def as_use(part: Any) -> str:
    """A name stays as it is, and an object is registered. A list of either is joined by commas."""
    if isinstance(part, list | tuple):
        return ",".join(map(as_use, part))
    return part if isinstance(part, str) else register(part)


def given_objects(text: str) -> dict[str, Any]:
    """The registered objects that the text names, for `restore` in another process."""
    return {use: part for use, part in _given.items() if use in text}


def restore(objects: Mapping[str, Any]) -> None:
    _given.update(objects)


def given_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _given.get(value, value) if isinstance(value, str) else value for name, value in options.items()}


def withheld(use: str) -> str:
    """For settings out of a checkpoint, which must never run a file: a name that leads to no code."""
    return f"{FROM_PYTHON}{use}" if is_users(use) and not use.startswith(FROM_PYTHON) else use


def is_users(use: str) -> bool:
    return ":" in use


def is_available(use: str) -> bool:
    return not use.startswith(FROM_PYTHON) or use in _given


def part_name(use: str) -> str:
    """For messages: without the digest of an object."""
    return use.rpartition(":")[2] if use.startswith(FROM_PYTHON) else use


def source_file(use: str) -> Path | None:
    """The user's file that `use` names, or None for a built-in part or an object."""
    if use.startswith(FROM_PYTHON):
        return None
    file, colon, _ = use.rpartition(":")
    if not colon:
        if use.endswith(".py"):
            raise UserError(f"Say what to take from {use}, as in {use}:name.")
        return None
    path = Path(file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"There is no Python file {file}, which '{use}' names.")
    return path.resolve()


def find_part(kind: str, use: str, built_in: Mapping[str, Any]) -> Any:
    if use.startswith(FROM_PYTHON):
        return _given[use] if use in _given else partial(_refuse, kind, use)
    path = source_file(use)
    if path is None:
        if use not in built_in:
            raise unknown(kind, use, built_in)
        return built_in[use]
    module, name = Plugin.of(path).module, use.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        raise unknown(f"{kind} in {path.name}:", name, (key for key, value in vars(module).items() if callable(value)))
    return getattr(module, name)


def _refuse(kind: str, use: str, *_: Any, **__: Any) -> NoReturn:
    raise UserError(
        f"The {kind} {part_name(use)} is your own code, which a checkpoint is never allowed to run. "
        "Name it again, as in load_from_checkpoint(path, parts={'rewards.NAME.use': function})."
    )


def make_part(kind: str, use: str, built_in: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """A class is made with the options. A function gets them at every call."""
    part, values = find_part(kind, use, built_in), given_values(options)
    if isinstance(part, type):
        with blamed(f"Making the {kind} {part_name(use)}"):
            return part(**values)
    if isinstance(part, nn.Module) and kind != "reward":
        part = copy.deepcopy(part)  # it may train, and the user's object must still be the one that the key describes
    if not values:
        return part
    return _WithOptions(part, values)


class _WithOptions(nn.Module):
    """A Module, so that a part which is one still moves to the device."""

    def __init__(self, part: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.part, self.options, self.levels = part, options, getattr(part, "levels", ())

    def forward(self, *arguments: Any) -> Any:
        return self.part(*arguments, **self.options)


def accepted_options(part: Any, positional: int) -> dict[str, Any] | None:
    """The names and defaults of what a part takes after the `positional` arguments, or None if it takes any name.

    A class gets its options when it is made. Only a network is then given other arguments too.
    """
    function = part.forward if isinstance(part, nn.Module) else part
    positional = 0 if isinstance(part, type) and not issubclass(part, Network) else positional
    if isinstance(part, type) and part.__init__ is nn.Module.__init__:  # type: ignore[misc]
        return {}
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except TypeError, ValueError:  # it is not callable, or is written in C
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {each.name: each.default for each in parameters[positional:] if each.kind is not each.VAR_POSITIONAL}


@contextmanager
def blamed(part: str) -> Iterator[None]:
    """An exception in a user's code becomes a short error that names the part and the line.

    The files that the code opens are reported to the listeners of `file_reads`. It runs in full precision, as it did
    when its author tried it.
    """
    try:
        with watched(), full_precision():
            yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users_frames = [frame for frame in frames if not is_library(frame.filename)]
        place = f" ({users_frames[-1].filename}, line {users_frames[-1].lineno})" if users_frames else ""
        raise UserError(f"{part} raised {type(error).__name__}: {error}{place}") from error


def source_digest(use: str) -> str:
    """What identifies a part. For a user's file, that is its text and that of the neighbours which it imports."""
    path = source_file(use)
    if path is None:
        return use
    texts = [hashlib.sha256(source).hexdigest() for source in read_sources(path).values()]
    return value_digest([use.rpartition(":")[2], *texts])
