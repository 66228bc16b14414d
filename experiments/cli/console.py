"""What the commands share: their arguments, and a standard output that holds only the result."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from captionrl.runtime.progress import printable
lazy from experiments.config.keys import parse_arguments


def paths_and_keys(arguments: list[str], wanted: str | None = "image or folder") -> tuple[list[Path], dict[str, Any]]:
    keys = [argument for argument in arguments if "=" in argument and not os.path.lexists(argument)]
    paths = [Path(argument) for argument in arguments if argument not in keys]
    if wanted and not paths:
        raise UserError(f"Name at least one {wanted}.")
    return paths, parse_arguments(keys)


@contextmanager
def working() -> Iterator[None]:
    """Whatever libraries and users' rewards print goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_initialized() and distributed.get_rank() > 0)


def show(result: Any) -> None:
    if is_first_rank() and result != "":
        print(printable(result) if isinstance(result, str) else json.dumps(result, indent=1), flush=True)
