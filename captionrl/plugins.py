"""Parts named in a recipe: a built-in name, or `path/to/file.py:name`."""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from captionrl.errors import UserError, unknown
from captionrl.files import file_digest, value_digest

OWN_PACKAGES = ("captionrl", "datamodules", "rewards", "lightning_modules", "experiments")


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
    module, name = _import(path), use.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        raise unknown(f"{kind} in {path.name}:", name, (key for key, value in vars(module).items() if callable(value)))
    return getattr(module, name)


@contextmanager
def blamed(part: str) -> Iterator[None]:
    """An exception in a user's code becomes a short error that names the part and the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{part} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        ) from error


def source_digest(use: str) -> str:
    """What identifies a part. For a user's, that is the text of its file and of the neighbours which that imports."""
    path = source_file(use)
    if path is None:
        return use
    files = [path]
    for file in files:  # grows as imports are found
        files += sorted(set(_neighbours(file, path.parent)) - set(files))
    return value_digest([use.rpartition(":")[2], *map(file_digest, files)])


def _neighbours(file: Path, folder: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise UserError(f"Could not import {file}: SyntaxError: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base, package = folder, ""
            if isinstance(node, ast.ImportFrom):
                base, package = file.parents[node.level - 1] if node.level else folder, node.module or ""
            for alias in node.names:
                parts = f"{package}.{alias.name}".strip(".").split(".")
                if parts[0] in OWN_PACKAGES and base == folder:
                    continue
                for stem in (base.joinpath(*parts[: depth + 1]) for depth in range(len(parts))):
                    yield from (found for found in (stem.with_suffix(".py"), stem / "__init__.py") if found.is_file())


def _import(path: Path) -> ModuleType:
    name = f"captionrl_plugin_{file_digest(path)}"  # never the file's own name, which may be `rewards`
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # last, so that it finds its neighbours and hides nothing
        try:
            # From the source: cached bytecode misses an edit of the same length within a second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"Could not import {path}: {type(error).__name__}: {error}") from error
    return sys.modules[name]
