"""Digests of parts that were defined in a script or a notebook."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from captionrl.errors import UserError
from captionrl.runtime.plugins.object_digest import object_digest

NOTEBOOK = """
import collections, dataclasses, enum, functools, logging, math, re, threading
import numpy as np
import torch
from captionrl.metrics import score_captions

WORDS = {"dog", "cat", "bird", "fish"}
PATTERN = re.compile("a+")
TABLE = np.arange(4000.0)
COUNTS = collections.defaultdict(lambda: 11, dog=12)
UNUSED = 13
LOG, LOCK = logging.getLogger("mine"), threading.Lock()

class Mode(enum.Enum):
    LOW = 14

@dataclasses.dataclass(slots=True)
class Limits:
    longest: int = 15

@functools.cache
def helper(n):
    return helper(n - 1) if n else math.floor(16.5)

def scaled(factor):
    return lambda x: x * factor

twice = scaled(17)

class Base(torch.nn.Module):
    levels = ["pooled"]

    @property
    def offset(self):
        return 18

    @staticmethod
    def shift():
        return 19

class Reward(Base):
    def __init__(self, weight):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.full((3,), weight, dtype=torch.half))
        self.limits, self.itself = Limits(), [self]

    @torch.no_grad()
    def forward(self, rollout, power=20, *, floor=21):
        class Inner:
            size = 22
        try:
            kept = [word for word in rollout if word in WORDS and word not in {"an", "the", "a"}]
        except KeyError:
            pass
        LOG.info(LOCK), score_captions
        return helper(3) + twice(TABLE[0]) + COUNTS[kept] + Mode.LOW.value + len(PATTERN.findall(""))

instance = Reward(23.0)
part = functools.partial(instance.forward, power=24)
part.levels = ["grid"]
"""


def digest(source, name="part"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, f"<cell {len(source)}>", "exec"), namespace)
    return object_digest(namespace[name])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (11, 12, *range(14, 25))),
        ('"fish"', '"cow"'),
        ('"the"', '"this"'),
        ("a+", "b+"),
        ("np.arange(4000.0)", "np.arange(4000.0); TABLE[2000] = 0"),
        ("math.floor", "math.ceil"),
        ("x * factor", "x + factor"),
        ("KeyError", "IndexError"),
        ('"pooled"', '"fine"'),
        ('"grid"', '"fine"'),
        ("import score_captions", "import Scores as score_captions"),
    ],
)
def test_a_change_that_could_change_the_result_changes_the_digest(old, new):
    assert old in NOTEBOOK and digest(NOTEBOOK.replace(old, new)) != digest(NOTEBOOK)


@pytest.mark.parametrize("name", ["part", "instance", "Reward", "twice"])
def test_places_comments_docstrings_and_unused_values_do_not(name):
    edited = "\n\n" + NOTEBOOK.replace("13", "99").replace("        class Inner", "        # why\n        class Inner")
    edited = edited.replace("floor=21):\n", 'floor: int = 21):\n        """Words."""\n')
    assert digest(edited, name) == digest(NOTEBOOK, name)


def test_the_digest_is_the_same_in_another_process(tmp_path):
    (tmp_path / "script.py").write_text(
        f"{NOTEBOOK}\nfrom {object_digest.__module__} import object_digest\nprint(object_digest(part))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(Path(__file__).parents[3])}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    assert printed.strip() == digest(NOTEBOOK)


def test_a_module_of_the_users_that_is_imported_in_the_function_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for text in ("VALUE = 1", "VALUE = 2"):
        (tmp_path / "late.py").write_text(text)
        digests.add(digest("def part():\n    import late\n    return late.VALUE"))
    assert len(digests) == 2


def test_a_value_that_cannot_be_compared_is_refused():
    with pytest.raises(UserError, match="uses a generator"):
        digest("numbers = (n for n in range(3))\npart = lambda: next(numbers)")
