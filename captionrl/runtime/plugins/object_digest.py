"""A digest of a function, class or instance that has no usable source file, as in a notebook.

It covers the code and every value that the code can reach. Library code is hashed by name, and ours by its source.
"""

import copyreg
import dis
import functools
import hashlib
import importlib
import inspect
import io
import logging
import sys
import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

lazy import numpy as np
lazy import torch

from captionrl.errors import UserError
from captionrl.runtime.plugins.code_digest import OWN_PACKAGES, SOURCE
from captionrl.runtime.plugins.file_reads import is_library
from captionrl.runtime.plugins.importing import read_sources

PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), range)
# The state of these objects cannot change a result, so only their type is hashed.
STATELESS = (logging.Logger, type(threading.Lock()), type(threading.RLock()), threading.local)
# Python's own entries in a class, and its records of where the class was written.
CLASS_BOOKKEEPING = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("__type_params__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__"),
}


def object_digest(value: object) -> str:
    """The same in every process, wherever the object was defined. Take it before calls change the object's state."""
    return _Digester([]).digest(value)


class _Digester:
    def __init__(self, ancestors: list[int]) -> None:
        self.ancestors = ancestors  # the ids of the objects being described, to end cycles
        self.done: dict[int, tuple[object, str]] = {}  # keeping the object stops Python from reusing its id

    def digest(self, value: Any) -> str:
        if type(value) in PLAIN:
            return repr(value)
        if id(value) in self.ancestors:
            return f"cycle {len(self.ancestors) - self.ancestors.index(id(value))}"
        if id(value) not in self.done:
            self.ancestors.append(id(value))
            parts = [self.digest(part) for part in self._parts(value)]
            self.ancestors.pop()
            self.done[id(value)] = value, _hash(repr(parts).encode())
        return self.done[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield from (type(value).__name__, *value)
        elif type(value) is dict:
            yield from ("dict", *(key_or_value for pair in value.items() for key_or_value in pair))
        elif isinstance(value, set | frozenset):  # its order differs between processes
            yield from ("set", *sorted(_Digester(self.ancestors).digest(item) for item in value))
        elif isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().contiguous()
            yield from (str(value.dtype), tuple(value.shape), _hash(dense.reshape(-1).view(torch.uint8).numpy()))
        elif isinstance(value, np.ndarray):
            yield from (str(value.dtype), value.shape)
            yield value.tolist() if value.dtype.hasobject else _hash(value.tobytes())
        elif isinstance(value, ModuleType):
            yield from _module(value)
        elif isinstance(value, CodeType):
            yield from _code(value)
        elif isinstance(value, FunctionType):
            yield from _function(value)
        elif isinstance(value, type):
            yield from _class(value)
        else:
            yield from _instance(value)


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _is_users(module: str | None) -> bool:
    """`__main__` is the user's even where a notebook's launcher is its file."""
    if module is None or module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return not is_library(file) if file else module.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}


def _named(module: str, qualified_name: str) -> str:
    if module.partition(".")[0] not in OWN_PACKAGES:
        return f"{module}.{qualified_name}"
    top = qualified_name.partition(".")[0]
    return f"{qualified_name} {_own_code(module, top if top.isidentifier() else '*')}"


def _own_code(module: str, name: str) -> str:
    return SOURCE.code(SOURCE.used_by(f"from {module} import {name}".encode())).digest


def _module(module: ModuleType) -> Iterator[Any]:
    if _is_users(module.__name__):
        yield {name: value for name, value in vars(module).items() if not name.startswith("__")}
    elif module.__name__.partition(".")[0] in OWN_PACKAGES:
        yield _own_code(module.__name__, "*")
    else:
        yield module.__name__


def _code(code: CodeType) -> Iterator[Any]:
    """Instructions with their arguments' values, which leaves out line numbers, file names and docstrings."""
    yield code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    yield code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    instructions = [
        instruction for instruction in dis.get_instructions(code) if instruction.opname not in ("NOP", "EXTENDED_ARG")
    ]
    offsets = [instruction.offset for instruction in instructions]

    def instruction_index(offset: int) -> int:  # a NOP only keeps a line number, and must not move a jump
        return bisect_left(offsets, offset)

    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        if not (following and following.argval in ("__firstlineno__", "__doc__") and following.opname == "STORE_NAME"):
            yield (
                instruction.opname,
                instruction_index(instruction.argval) if instruction.opcode in dis.hasjump else instruction.argval,
            )
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        yield instruction_index(entry.start), instruction_index(entry.end), instruction_index(entry.target)


def _function(function: FunctionType) -> Iterator[Any]:
    module = function.__globals__.get("__name__")  # `functools.wraps` changes __module__, and not this
    is_users = _is_users(module)
    if is_users:
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield dict(_globals(function.__code__, function.__globals__))
    else:
        yield _named(str(module), function.__code__.co_qualname)
    if is_users or function.__closure__:  # a library's decorator holds the user's function
        yield vars(function)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not yet assigned
                yield "empty"


def _globals(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The values of the global names that the code reads. Of a module, only the attribute that it takes."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if (
            instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            and instruction.argval in namespace
            and instruction.argval != "__name__"
        ):
            name, value = instruction.argval, namespace[instruction.argval]
            for following in instructions[index + 1 :]:
                if not (isinstance(value, ModuleType) and following.opname == "LOAD_ATTR"):
                    break
                name, value = f"{name}.{following.argval}", getattr(value, following.argval, None)
            yield name, value
        elif instruction.opname == "IMPORT_NAME" and (source := _imported_source(instruction.argval)):
            yield f"import {instruction.argval}", source
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, namespace)


def _imported_source(name: str) -> object:
    """For an import inside a function, which may not have run yet: our module, or the text of the user's."""
    top = name.partition(".")[0]
    if top in OWN_PACKAGES:
        return importlib.import_module(name)
    spec = PathFinder.find_spec(top) if top else None
    if spec is None or spec.origin is None or is_library(spec.origin):
        return None
    files = sorted(Path(spec.origin).parent.rglob("*.py")) if spec.submodule_search_locations else [Path(spec.origin)]
    return [list(read_sources(file).values()) for file in files]


def _class(kind: type) -> Iterator[Any]:
    if not _is_users(kind.__module__):
        yield _named(kind.__module__, kind.__qualname__)
        return
    yield from (type(kind), kind.__bases__)
    members = vars(kind).items()
    yield {
        name: member
        for name, member in members
        if name not in CLASS_BOOKKEEPING and not isinstance(member, MemberDescriptorType)
    }


def _instance(value: Any) -> Iterator[Any]:
    yield type(value)
    if isinstance(value, STATELESS):
        return
    if isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, BuiltinFunctionType):
        yield from (value.__qualname__, value.__self__)
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        yield value.__wrapped__
    elif isinstance(value, MappingProxyType):
        yield dict(value)
    elif isinstance(value, io.TextIOWrapper) and value.writable():  # a log
        return
    else:
        yield from _pickled(value)


def _pickled(value: Any) -> Iterator[Any]:
    """What pickle would store."""
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:  # a class's own __reduce__ or __getstate__ may raise anything
        raise UserError(
            f"Your code uses a {type(value).__name__}, whose contents cannot be compared with an earlier run's. "
            "Make that object inside the function, or in the __init__ of a class that you pass."
        ) from error
    if isinstance(reduced, str):
        yield reduced
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)
