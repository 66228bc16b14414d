"""Our packages have everyday names, so a user's own file may be found first."""

from importlib.util import find_spec
from pathlib import Path

OTHER_PACKAGES = ("captionrl", "datamodules", "rewards", "lightning_modules")


def refuse_hidden_packages() -> None:
    root = Path(__file__).resolve().parents[1]
    for name in OTHER_PACKAGES:
        if spec := find_spec(name):
            found = Path(spec.origin or next(iter(spec.submodule_search_locations or [name])))
            if found.resolve().parent != root / name:
                raise ImportError(f"{found} hides captionrl's package '{name}'. Rename it, for example to my_{name}.")
