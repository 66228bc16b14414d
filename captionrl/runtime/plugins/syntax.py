"""What a piece of source does, as tokens without its comments, docstrings, annotations, formatting or messages."""

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

type Dotted = tuple[str, ...]  # a name and the attributes that follow it

IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind", "simple", "is_lazy", "msg"}


class Imported(NamedTuple):
    module: str
    attributes: Dotted = ()


def imports_of(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, Imported]]:
    """Each name that the statement binds, and what it stands for. `package` is where a relative import starts."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            first = alias.name.partition(".")[0]
            yield alias.asname or first, Imported(alias.name if alias.asname else first)
            continue
        parents = package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = f"{parents}.{node.module or ''}".strip(".")
        yield alias.asname or alias.name, Imported(module, () if alias.name == "*" else (alias.name,))


def dotted(node: ast.AST) -> Dotted:
    """`a.b.c` as a tuple, and an empty one for any other expression."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return (*owner, node.attr) if owner else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


class Syntax:
    def __init__(self, nodes: Iterable[ast.AST], package: str, is_message: Callable[[Dotted], bool]) -> None:
        self.tokens: list[str] = []
        self.globals: list[tuple[int, Dotted]] = []  # the names that are not local, and their indices in `tokens`
        self.imports: list[tuple[str, Imported]] = []
        self.mentions: set[str] = set()  # attributes and strings
        self.subscripts: set[str] = set()  # the strings in `table["name"]`
        self._package, self._is_message = package, is_message
        self._locals: set[str] = set()
        self._visit(list(nodes))

    def _visit(self, node: object) -> None:
        match node:
            case ast.Name() | ast.Attribute() if name := dotted(node):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self._locals.add(node.id)
                self.globals.append((len(self.tokens), name))
                self.mentions.update(name[1:])
                self.tokens.append(".".join(name))
            case list():
                self.tokens.append("[")
                for item in node:
                    self._visit(item)
                self.tokens.append("]")
            case ast.Constant():
                self.tokens.append(f"={node.value!r}")
                if isinstance(node.value, str):
                    self.mentions.add(node.value)
            case ast.Expr(ast.Constant()) | ast.AnnAssign(ast.Attribute(), value=None) | ast.Pass():
                pass
            case ast.Expr(ast.Call(function)) if self._is_message(dotted(function)):
                pass
            case ast.Raise(ast.Call(kind)):
                self.tokens.append(f"raise {dotted(kind)[-1:]}")
            case ast.AnnAssign() if node.value:
                self._visit(ast.Assign([node.target], node.value))
            case ast.Import() | ast.ImportFrom():
                self.imports += imports_of(node, self._package)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._visit([type(node).__name__, node.name, *node.decorator_list])
                self._visit_function(node.args, node.body)
            case ast.Lambda():
                self._visit_function(node.args, node.body)
            case ast.comprehension() | ast.ClassDef():
                # These have their own scope, so their names shadow no global in the rest of the function.
                outer_locals, self._locals = self._locals, set()
                self._visit_fields(node)
                self._locals = outer_locals
            case ast.AST():
                self._visit_fields(node)
            case _:
                self.tokens.append(repr(node))

    def _visit_fields(self, node: ast.AST) -> None:
        if isinstance(node, ast.Attribute):
            self.mentions.add(node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            self.subscripts.add(str(node.slice.value))
        elif isinstance(node, ast.Global):
            self._locals.add("global")
        self.tokens.append(type(node).__name__)
        for field in node._fields:
            # Empty fields are left out, so that one which a later Python adds changes nothing.
            if field not in IGNORED_FIELDS and (value := getattr(node, field, None)):
                self.tokens.append(field)
                self._visit(value)
        self.tokens.append(")")

    def _visit_function(self, arguments: ast.arguments, body: object) -> None:
        self._visit(arguments)  # defaults are evaluated outside the function
        named = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg)
        outer_locals, self._locals = self._locals, {argument.arg for argument in named if argument}
        start = len(self.globals)
        self._visit(body)
        if "global" not in self._locals:  # with a `global` statement, an assigned name need not be local
            self.globals[start:] = [
                (token_index, name) for token_index, name in self.globals[start:] if name[0] not in self._locals
            ]
        self._locals = outer_locals


@cache
def mentions_in(source: bytes) -> set[str]:
    """The attributes and strings in a file."""
    return Syntax([ast.parse(source)], "", lambda _: False).mentions
