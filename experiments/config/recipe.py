"""Recipe files: what a stage is, what it extends, and what changes with its size."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from captionrl.errors import UserError, unknown
from experiments.config.keys import assign, flatten, options_last
from experiments.config.schema import MODULES, SIZES, StageConfig

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").rglob("*.yaml"))}
NAMES = [name for name in BUILT_IN if not name.startswith("_")]
SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Recipe:
    path: Path
    variant: str = ""  # the study's row that changes it, which makes it a stage apart from the plain recipe

    @property
    def name(self) -> str:
        return self.variant or self.path.stem

    @classmethod
    def find(cls, reference: str, beside: Path | None = None) -> Recipe:
        """A built-in name, or a YAML file; a recipe may name one that lies `beside` it."""
        if reference in BUILT_IN:
            return cls(BUILT_IN[reference])
        if not reference.lower().endswith(SUFFIXES):
            raise unknown("recipe", reference, NAMES)
        path = Path(located(reference, beside)).expanduser()
        if not path.is_file():
            raise UserError(f"There is no recipe file {reference}.")
        return cls(path.resolve())

    def layers(self, below: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
        """The files' contents, from the one that extends nothing to this one."""
        if self.path in below:
            raise UserError(f"{self.path} extends itself.")
        own = read_yaml(self.path, "extends: rl-scst")
        parent = own.pop("extends", None)
        inherited = Recipe.find(str(parent), self.path.parent).layers((*below, self.path)) if parent else []
        return [*inherited, (self.path, own)]

    def user_keys(self, size: str | None) -> dict[str, Any]:
        """The dotted keys that the user's own files set, as opposed to the built-in recipes that they extend."""
        own = [(path, layer) for path, layer in self.layers() if path not in BUILT_IN.values()]
        return {key: value for path, layer in own for key, value in dotted_keys(path, layer, size)}

    def built_in_keys(self, size: str | None) -> dict[str, Any]:
        """The dotted keys that the built-in recipes set, beyond the defaults that all of them share."""
        named = [(path, layer) for path, layer in self.layers() if path in map(BUILT_IN.get, NAMES)]
        return {key: value for path, layer in named for key, value in dotted_keys(path, layer, size)}

    def schema(self) -> type[StageConfig]:
        module = next((layer["module"] for _, layer in reversed(self.layers()) if "module" in layer), None)
        if module not in tuple(MODULES):
            raise UserError(f"{self.path} needs 'extends: RECIPE', or 'module:' with one of {', '.join(MODULES)}.")
        return MODULES[module]

    def config(self, size: str) -> DictConfig:
        config: DictConfig = OmegaConf.structured(self.schema())
        for path, layer in self.layers():
            for key, value in options_last(self.schema(), dotted_keys(path, layer, size)):
                assign(config, key, value, f" in {path.name}")
        return config


def read_yaml(path: Path, example: str) -> dict[str, Any]:
    """A file's keys and values. The caller may change the outer dictionary, and nothing inside it."""
    try:
        content = _parsed(path.read_text("utf-8-sig"))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold keys and values, such as '{example}'.")
    return {str(key): value for key, value in content.items()}


@lru_cache(256)
def _parsed(text: str) -> Any:
    """By text and not by path, so that an edited file is never stale."""
    return OmegaConf.to_container(OmegaConf.create(text))


def dotted_keys(path: Path, layer: dict[str, Any], size: str | None) -> list[tuple[str, Any]]:
    general = {key: value for key, value in layer.items() if key not in ("module", *SIZES)}
    sized = layer.get(size or "") or {}
    if not isinstance(sized, dict):
        raise UserError(f"{path}: '{size}' must hold the keys that differ at that size.")
    pairs = [*flatten(general), *flatten(sized)]
    return [
        (key, _located_metrics(v, path.parent) if _is_metrics(key) else located(v, path.parent)) for key, v in pairs
    ]


def _is_metrics(key: str) -> bool:
    return key.rpartition(".")[2] == "metrics"


def _located_metrics(value: Any, folder: Path) -> Any:
    """A YAML list, or text with commas."""
    if not isinstance(value, list | str):
        return value
    names = value.split(",") if isinstance(value, str) else map(str, value)
    return ",".join(located(name.strip(), folder) for name in names)


def located(value: Any, folder: Path | None) -> Any:
    """A recipe's own recipes and Python files are looked for beside it first."""
    if isinstance(value, list):
        return [located(item, folder) for item in value]
    if folder and isinstance(value, str):
        file = value.rpartition(":")[0] if ".py:" in value else value
        if file.lower().endswith((".py", *SUFFIXES)) and (folder / file).is_file():
            return str(folder / value)
    return value
