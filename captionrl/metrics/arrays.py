"""The metrics' kernels run on NumPy's arrays for scores, which need not wait for torch, and on tensors for rewards."""

from typing import Any

import numpy as np
lazy import torch

type Array = Any  # of either library; the kernels use only what both spell alike


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def cast(array: Array, dtype: str) -> Array:
    xp = library_of(array)
    return xp.asarray(array, dtype=getattr(xp, dtype))
