"""A digest of the definitions in our packages that some code uses, found by following its global names.

It is made from the source and holds no path, so it is the same in every process and after a definition has moved.
"""

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from captionrl.errors import UserError, unknown
from captionrl.runtime.files import value_digest
from captionrl.runtime.plugins.syntax import Dotted, Imported, Syntax, dotted, imports_of
from captionrl.runtime.progress import notice
from captionrl.runtime.settings import require_range

OWN_PACKAGES = ("captionrl", "datamodules", "rewards", "lightning_modules", "experiments")
# These only make messages, so they and the calls to them are left out of the digest.
MESSAGES = (UserError, unknown, notice, require_range)
SETTINGS_SUFFIXES = ("Settings", "Config")  # the names of settings dataclasses end in these
TOP_LEVEL_CODE = "<statements>"  # a module's top-level code that defines nothing


@dataclass(eq=False)
class Definition:
    """A top-level function, constant or class, a method, or a field of a settings class."""

    module: Module
    name: str
    nodes: list[Any] = field(default_factory=list)
    members: list[Definition] = field(default_factory=list)  # of a class
    is_settings: bool = False


class Module:
    def __init__(self, source: bytes, file: str, package: str) -> None:
        self.package = package
        self.definitions: dict[str, Definition] = {}
        self.imports: dict[str, Imported] = {}
        for node in ast.parse(source, file).body:
            match node:
                case ast.Import() | ast.ImportFrom():
                    self.imports.update(imports_of(node, package))
                case ast.ClassDef():
                    self._add_class(node)
                case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                    self._add(name, node)
                case ast.Assign([ast.Tuple(names)]) if all(isinstance(target, ast.Name) for target in names):
                    for target in names:
                        self._add(dotted(target)[0], node)
                case ast.Expr(ast.Constant()) | ast.TypeAlias():
                    pass
                case _:
                    self._add(TOP_LEVEL_CODE, node)

    def _add(self, name: str, node: ast.AST) -> Definition:
        definition = self.definitions.setdefault(name, Definition(self, name))
        definition.nodes.append(node)
        return definition

    def _add_class(self, node: ast.ClassDef) -> None:
        definition, body, node.body = self._add(node.name, node), node.body, []
        decorators = [
            dotted(decorator.func if isinstance(decorator, ast.Call) else decorator)[-1:]
            for decorator in node.decorator_list
        ]
        definition.is_settings = node.name.endswith(SETTINGS_SUFFIXES) and ("dataclass",) in decorators
        for item in body:
            match item:
                case ast.FunctionDef(name):
                    definition.members.append(self._add(f"{node.name}.{name}", item))
                case ast.AnnAssign(ast.Name(name)) if definition.is_settings:
                    definition.members.append(self._add(f"{node.name}.{name}", item))
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    node.body.append(item)


class Code(NamedTuple):
    digest: str
    mentions: frozenset[str]  # the attributes and strings in it
    definitions: frozenset[Definition]


class _Analysis(NamedTuple):
    digest: str
    uses: list[Definition]
    syntax: Syntax
    iterated: set[Definition]  # tables whose `values()` or `items()` it takes


class SourceTree:
    """Our packages' source, read at start-up so that the digest matches the imported code despite later edits."""

    def __init__(self, root: Path) -> None:
        self._sources: dict[str, tuple[bytes, str, str]] = {}
        for package in OWN_PACKAGES:
            for folder, _, files in (root / package).walk():
                parent = ".".join(folder.relative_to(root).parts)
                for file in files:
                    if file.endswith(".py") and not file.startswith("."):  # an editor's lock file may be a dead link
                        name = f"{parent}.{file[:-3]}".removesuffix(".__init__")
                        self._sources[name] = (folder / file).read_bytes(), str(folder / file), parent
        self._modules: dict[str, Module] = {}
        self._analyses: dict[Definition, _Analysis] = {}
        self._registries: dict[Definition, dict[str, Definition]] = {}

    def find(self, objects: Iterable[Any]) -> set[Definition]:
        """The definitions of classes, functions and methods."""
        found = set()
        for target in objects:
            top, *members = target.__qualname__.split(".")
            (owner,), _ = self._resolve(Imported(target.__module__, (top,)))
            found.add(owner.module.definitions[".".join([owner.name, *members[:1]])])
        return found

    @cached_property
    def _messages(self) -> set[Definition]:
        return self.find(MESSAGES)

    def used_by(self, source: bytes) -> set[Definition]:
        """The definitions in our packages that a user's file uses."""
        return set(self._analyse(Definition(Module(b"", "", ""), "", [ast.parse(source)])).uses)

    def code(
        self,
        roots: Collection[Definition],
        skipped: Collection[Definition] = (),
        chosen: Collection[str] | None = None,
        configured: Collection[Definition] = (),
    ) -> Code:
        """The digest of `roots` and of all that they use, without entering the `skipped` definitions.

        Of a registry, only the entries that are `chosen` count, or all if that is None. Of a settings class, only the
        members that the code mentions count, and no field of a `configured` class, whose values the caller knows.
        """
        skipped = {*skipped, *self._messages}
        reached: dict[Definition, list[Definition]] = {}
        mentions: set[str] = set()
        unmentioned: list[Definition] = []
        waiting = list(roots)
        while waiting:
            definition = waiting.pop()
            if definition not in reached and definition not in skipped:
                analysis = self._analyse(definition)
                mentions |= analysis.syntax.mentions
                reached[definition] = [used for used in self._uses(analysis, chosen) if used not in skipped]
                waiting += reached[definition]
                if top_level_code := definition.module.definitions.get(TOP_LEVEL_CODE):
                    waiting.append(top_level_code)
                if definition.is_settings:
                    unmentioned += _settings_members(definition, with_fields=definition not in configured)
                else:
                    waiting += definition.members
            if not waiting:
                waiting = [member for member in unmentioned if member.name.rpartition(".")[2] in mentions]
                unmentioned = [member for member in unmentioned if member not in waiting]
        # Each line includes the digests of what a definition uses, because two modules may define the same name.
        analyses = self._analyses
        lines = [[analyses[user].digest, *(analyses[used].digest for used in uses)] for user, uses in reached.items()]
        return Code(value_digest(sorted(lines)), frozenset(mentions), frozenset(reached))

    def _uses(self, analysis: _Analysis, chosen: Collection[str] | None) -> Iterator[Definition]:
        for used in analysis.uses:
            if chosen is not None and used not in analysis.iterated and (entries := self._registry(used)):
                names = entries.keys() & {*chosen, *analysis.syntax.subscripts}
                yield from (entries[name] for name in sorted(names))
            else:
                yield used

    def _registry(self, table: Definition) -> dict[str, Definition]:
        """The entries of a top-level dictionary from names to our code, and none for any other definition."""
        if table not in self._registries:
            self._registries[table] = {}
            match table.nodes:
                case [ast.Assign(value=ast.Dict(keys, values)) | ast.AnnAssign(value=ast.Dict(keys, values))]:
                    names = [self._string(table.module, key) for key in keys]
                    if all(names) and all(self._is_code(table.module, value) for value in values):
                        self._registries[table] = {
                            name: Definition(table.module, f"{table.name}[{name}]", [value])
                            for name, value in zip(names, values, strict=True)
                        }
        return self._registries[table]

    def _string(self, module: Module, node: ast.expr | None) -> str:
        """The string that a literal or a named constant holds, or else an empty one."""
        if node and (found := self._look_up(module, dotted(node))[0]):
            node = getattr(found[0].nodes[0], "value", None)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    def _is_code(self, module: Module, value: ast.expr) -> bool:
        named = (
            definition.nodes[0] for node in ast.walk(value) for definition in self._look_up(module, dotted(node))[0]
        )
        kinds = ast.Lambda, ast.FunctionDef, ast.ClassDef
        return isinstance(value, ast.Lambda | ast.Name | ast.Attribute | ast.Call) and any(
            isinstance(node, kinds) for node in (*ast.walk(value), *named)
        )

    def _analyse(self, definition: Definition) -> _Analysis:
        if definition not in self._analyses:
            module, messages = definition.module, self._messages
            syntax = Syntax(
                definition.nodes, module.package, lambda name: not messages.isdisjoint(self._look_up(module, name)[0])
            )
            tokens, uses, iterated = syntax.tokens, list[Definition](), set[Definition]()
            for token_index, name in syntax.globals:
                inner = next((imported for bound, imported in syntax.imports if bound == name[0]), None)
                found, spelling = self._resolve(inner, name[1:]) if inner else self._look_up(module, name)
                tokens[token_index] = ".".join(spelling)
                uses += found
                if name[-1] in ("values", "items"):
                    iterated.update(found)
            for bound, imported in syntax.imports:  # an imported name may be used indirectly, so count it as used
                if imported.attributes or bound == "*":
                    uses += self._resolve(imported)[0]
            self._analyses[definition] = _Analysis(value_digest([definition.name, tokens]), uses, syntax, iterated)
        return self._analyses[definition]

    def _look_up(self, module: Module, name: Dotted) -> tuple[list[Definition], Dotted]:
        """The definitions that a global name refers to, and a canonical name that is the same for any import style."""
        if name and name[0] in module.definitions:
            return [module.definitions[name[0]]], name
        if name and name[0] in module.imports:
            return self._resolve(module.imports[name[0]], name[1:])
        return [], name

    def _resolve(self, imported: Imported, more: Dotted = ()) -> tuple[list[Definition], Dotted]:
        path, name = imported.module, imported.attributes + more
        if path not in self._sources:
            return [], (path, *name)
        if path not in self._modules:
            self._modules[path] = Module(*self._sources[path])
        module = self._modules[path]
        if not name:
            return list(module.definitions.values()), ("<module>",)
        if name[0] in module.definitions or module.imports.get(name[0]) not in (None, Imported(path, name[:1])):
            return self._look_up(module, name)
        if f"{path}.{name[0]}" in self._sources:
            return self._resolve(Imported(f"{path}.{name[0]}"), name[1:])
        return [module.definitions[TOP_LEVEL_CODE]] if TOP_LEVEL_CODE in module.definitions else [], name


def _settings_members(settings: Definition, with_fields: bool) -> Iterator[Definition]:
    for member in settings.members:
        is_field = isinstance(member.nodes[0], ast.AnnAssign)
        is_validation = member.name.endswith(".__post_init__")  # it only checks the values, and changes no result
        counts = with_fields if is_field else not is_validation
        if counts:
            yield member


SOURCE = SourceTree(Path(__file__).parents[3])
