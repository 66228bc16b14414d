"""Imports a user's file. Each such plug-in gets its own copy of its neighbours: the files beside it that it imports."""

import ast
import builtins
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from captionrl.errors import UserError
from captionrl.runtime.files import value_digest
from captionrl.runtime.plugins.code_digest import OWN_PACKAGES
from captionrl.runtime.plugins.file_reads import (
    USER_MODULE,
    Access,
    is_library,
    listen_always,
    listening,
    stamp,
    watched,
)


def read_sources(path: Path) -> dict[Path, bytes]:
    """The text of a file, and of the neighbours that it imports."""
    files, sources = [path], {}
    for file in files:  # grows as imports are found
        sources[file] = file.read_bytes()
        files += sorted(set(_neighbours(file, sources[file], path.parent)) - set(files))
    return sources


def _neighbours(file: Path, source: bytes, folder: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source, file)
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


class Plugin(MetaPathFinder, Loader):
    """An imported user's file, and the importer of its neighbours.

    Neighbours keep their plain module names, because pickle needs them. Two plug-ins may have neighbours of the same
    name, so `sys.modules` holds those of one plug-in at a time. An import statement in a plug-in first swaps that
    plug-in's neighbours back in.
    """

    _loaded: ClassVar[dict[Path, Plugin]] = {}
    _active: ClassVar[Plugin | None] = None

    @classmethod
    def of(cls, path: Path) -> Plugin:
        """The plug-in at `path`. It is imported again if it, a neighbour, or a file read at import has changed."""
        listen_always(cls._record_later_read)
        sources, known = read_sources(path), cls._loaded.get(path)
        if not known or known.sources != sources or not known._read_files_unchanged():
            cls._loaded[path] = cls(path, sources)
        return cls._loaded[path]

    @classmethod
    def unused(cls, path: Path) -> Plugin:
        """Like `of`, but also imported again if it may have read a file since its import.

        It may have cached that file's contents. It would then not open the file again, and we would miss the read.
        """
        if path in cls._loaded and cls._loaded[path]._read_later:
            del cls._loaded[path]
        return cls.of(path)

    @classmethod
    def _record_later_read(cls, access: Access) -> None:
        if not access.written:
            for plugin in cls._loaded.values():  # the event does not say whose code it was
                plugin._read_later = True

    def __init__(self, path: Path, sources: dict[Path, bytes]) -> None:
        self.folder, self.sources, self._working_folder = path.parent, sources, Path.cwd()
        self.reads: dict[Access, tuple[int, ...] | None] = {}  # at import, with each read file's stamp
        self._modules: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}  # other modules of the same names, while this one is active
        self._written: set[Path] = set()
        self._added_folder = self._read_later = False
        name = f"captionrl_plugin_{value_digest(str(path))}"  # never the file's own name, which may be `rewards`
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = self.module = importlib.util.module_from_spec(spec)
        self._activate()
        try:
            with listening(self._record_access), watched():
                self.exec_module(self.module)
        except Exception as error:
            del sys.modules[name]
            raise UserError(f"Could not import {path}: {type(error).__name__}: {error}") from error

    def _read_files_unchanged(self) -> bool:
        moved = self._working_folder != Path.cwd()
        return all(
            stamp(read.path) == old_stamp and not (read.relative and moved) for read, old_stamp in self.reads.items()
        )

    def _record_access(self, access: Access) -> None:
        if access.written:
            self.reads = {
                read: old_stamp for read, old_stamp in self.reads.items() if not read.path.is_relative_to(access.path)
            }
            self._written.add(access.path)
        elif self._written.isdisjoint([access.path, *access.path.parents]):
            self.reads.setdefault(access, stamp(access.path))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if "." in name:
            spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._modules else None
        else:
            spec = PathFinder.find_spec(name, [str(self.folder)])
            if spec and self._would_hide(spec):
                return None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = self
        elif spec and spec.loader is None:  # a folder without __init__.py
            spec = ModuleSpec(name, self, is_package=True)
            spec.submodule_search_locations = [str(self.folder.joinpath(*name.split(".")))]
        return spec

    def _would_hide(self, neighbour: ModuleSpec) -> bool:
        """Whether the neighbour would shadow a library of its name or, if it is a plain folder, any module."""
        if neighbour.name in OWN_PACKAGES or neighbour.name in sys.stdlib_module_names:
            return True
        other_specs = (finder.find_spec(neighbour.name, None) for finder in sys.meta_path if finder is not self)
        other = next(filter(None, other_specs), None)
        if other is None or other.origin == neighbour.origin is not None:
            return False
        locations = [other.origin] if other.origin else other.submodule_search_locations or []
        return any(map(is_library, locations)) or (neighbour.origin is None and other.origin is not None)

    def exec_module(self, module: ModuleType) -> None:
        if module is not self.module:
            self._modules[module.__name__] = module
        if file := getattr(module, "__file__", None):
            vars(module).update({USER_MODULE: True, "__builtins__": vars(builtins) | {"__import__": self._import}})
            # Compile from source, because cached bytecode misses an edit that keeps the length and comes within a
            # second.
            source = self.sources[Path(file)] if Path(file) in self.sources else Path(file).read_bytes()
            try:
                exec(compile(source, file, "exec", dont_inherit=True), vars(module))
            except BaseException:
                self._modules.pop(module.__name__, None)
                raise

    def _import(self, *arguments: Any, **keywords: Any) -> ModuleType:
        self._activate()
        return builtins.__import__(*arguments, **keywords)

    def _activate(self) -> None:
        if Plugin._active is self:
            return
        if Plugin._active:
            Plugin._active._deactivate()
        Plugin._active = self
        importlib.invalidate_caches()  # a folder's listing may be from before a neighbour was written
        # A script may have imported a neighbour itself, before it was edited, or another file of that name.
        source_files = [file.relative_to(self.folder) for file in self.sources if file.is_relative_to(self.folder)]
        names = {file.parts[0].removesuffix(".py") for file in source_files[1:]} & sys.modules.keys()
        names = {name for name in names if self.find_spec(name, None)}
        self._hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        self._added_folder = str(self.folder) not in sys.path
        if self._added_folder:
            sys.path.append(str(self.folder))  # for the processes that it starts; last, so that it hides nothing

    def _deactivate(self) -> None:
        for name in self._modules:
            sys.modules.pop(name, None)
        sys.modules.update(self._hidden)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        if self._added_folder and str(self.folder) in sys.path:
            sys.path.remove(str(self.folder))
