"""A user's file runs with its own neighbours, as they are now."""

import importlib
import os
import pickle
import py_compile
import sys

import pytest

from captionrl.runtime.plugins.parts import find_part, source_digest

AT_IMPORT = "import scale\ndef value():\n    return scale.VALUE\n"
AT_CALL = "def value():\n    import scale\n    return scale.VALUE\n"
LAZY = "lazy import scale\ndef value():\n    return scale.VALUE\n"


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/', 1)}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return f"{folder}/mine.py:value"


def part(use):
    return find_part("reward", use, {})


@pytest.mark.parametrize("source", [AT_IMPORT, AT_CALL, LAZY])
def test_an_edited_neighbour_runs_even_if_its_bytecode_looks_fresh(tmp_path, source):
    use, scale = write(tmp_path, mine=source, scale="VALUE = 1"), tmp_path / "scale.py"
    py_compile.compile(scale, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    first, digest, status = part(use), source_digest(use), scale.stat()
    assert first() == 1 and part(use) is first
    scale.write_text("VALUE = 2")
    os.utime(scale, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert part(use)() == 2 and source_digest(use) != digest


@pytest.mark.parametrize("source", [AT_IMPORT, AT_CALL, LAZY])
def test_the_same_file_in_two_folders_has_each_folders_neighbours(tmp_path, source):
    first, second = (part(write(tmp_path / name, mine=source, scale=f"VALUE = '{name}'")) for name in "ab")
    assert [first(), second(), first()] == ["a", "b", "a"]


@pytest.mark.parametrize("package", [{}, {"tools____init__": ""}])
def test_a_neighbour_may_be_a_package(tmp_path, package):
    files = {"mine": "from tools.outer import value", "tools__outer": "from .inner import value"} | package
    for number in (1, 2):
        assert part(write(tmp_path, **files, tools__inner=f"def value(): return {number}"))() == number


def test_a_neighbour_that_a_script_imported_earlier_is_imported_anew(tmp_path, monkeypatch):
    use = write(tmp_path, mine=AT_IMPORT.replace("scale", "early"), early="VALUE = 1")
    part(write(tmp_path / "other", mine="def value(): ..."))
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("early").VALUE == 1
    write(tmp_path, early="VALUE = 2")
    assert part(use)() == 2
    del sys.modules["early"]


def test_a_neighbour_hides_no_library_and_its_classes_unpickle(tmp_path):
    source = "import colorsys, yaml, shapes\ndef value():\n    return colorsys.ONE_THIRD, yaml.dump, shapes.Dot()\n"
    _, _, dot = part(write(tmp_path, mine=source, colorsys="", yaml="", shapes="class Dot: ..."))()
    assert type(pickle.loads(pickle.dumps(dot))) is type(dot)


def test_a_file_that_was_read_at_import_is_read_again_when_it_changes(tmp_path):
    source = "from pathlib import Path\nTEXT = Path(__file__).with_name('a.txt').read_text()\nvalue = lambda: TEXT"
    use = write(tmp_path, mine=source)
    for text in ("one", "three"):
        (tmp_path / "a.txt").write_text(text)
        assert part(use)() == text
