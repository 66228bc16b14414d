"""Parts named in a recipe: a built-in name, or `path/to/file.py:name`."""

import hashlib
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from captionrl.errors import UserError, unknown
from captionrl.runtime.files import value_digest
from captionrl.runtime.plugins.file_reads import watched
from captionrl.runtime.plugins.importing import Plugin, read_sources
from captionrl.runtime.plugins.object_digest import object_digest


def source_file(use: str) -> Path | None:
    """The user's file that `use` names, or None for a built-in part."""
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
    path = source_file(use)
    if path is None:
        if use not in built_in:
            raise unknown(kind, use, built_in)
        return built_in[use]
    module, name = Plugin.of(path).module, use.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        raise unknown(f"{kind} in {path.name}:", name, (key for key, value in vars(module).items() if callable(value)))
    return getattr(module, name)


@contextmanager
def blamed(part: str) -> Iterator[None]:
    """An exception in a user's code becomes a short error that names the part and the line.

    The files that the code opens are reported to the listeners of `file_reads`.
    """
    try:
        with watched():
            yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{part} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        ) from error


def source_digest(use: object) -> str:
    """What identifies a part. For a user's file, that is its text and that of the neighbours which it imports."""
    if not isinstance(use, str):
        return object_digest(use)
    path = source_file(use)
    if path is None:
        return use
    texts = [hashlib.sha256(source).hexdigest() for source in read_sources(path).values()]
    return value_digest([use.rpartition(":")[2], *texts])
