"""The metric seam: a user's function from captions and references to one number for each image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, make_part


class UserMetric(NamedTuple):
    name: str
    function: Callable[[list[str], list[list[str]]], Any]

    @classmethod
    def find(cls, use: str, options: Mapping[str, Mapping[str, Any]]) -> UserMetric:
        """`options` holds each metric's settings under its name."""
        name = metric_name(use)
        return cls(name, make_part("metric", use, {}, options.get(name, {})))

    def per_image(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        with blamed(f"The metric '{self.name}'"):
            result = self.function(list(captions), [list(texts) for texts in references])
        try:
            values = np.asarray(result.tolist() if hasattr(result, "tolist") else result, dtype=float)
        except TypeError, ValueError:
            values = np.empty(0)
        if values.shape != (len(captions),) or not np.isfinite(values).all():
            raise UserError(
                f"The metric '{self.name}' must return a finite number for each of the {len(captions):,} captions, "
                f"not {result!r:.80}."
            )
        return list(values.tolist())


def metric_name(use: str) -> str:
    return use.rpartition(":")[2]
