"""Matrix products in the form that runs fastest for a decoder's shapes.

On a CPU, threads share a product out by the rows of its left factor, and each reads all of the right one. A step has
few rows and large weights, so it pays to make them share the weights instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS, VERY_FEW_ROWS = 256, 24


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type that autocast would give a matrix product with `weight`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """`F.linear` for (N, D) inputs, without a gradient."""
    if bias is None or torch.is_autocast_enabled(inputs.device.type):
        result = F.linear(inputs, weight, bias)
        return result if out is None else out.copy_(result)
    out = inputs.new_empty(len(inputs), len(weight)) if out is None else out
    if not _shared_badly(inputs):
        return torch.addmm(bias, inputs, weight.T, out=out)
    return torch.add(
        product(inputs, weight.T) if len(inputs) <= VERY_FEW_ROWS else (weight @ inputs.T).T, bias, out=out
    )


def product(left: Tensor, right: Tensor) -> Tensor:
    if not _shared_badly(left) or right.shape[1] % 2:
        return left @ right
    halves = right.unflatten(1, (2, -1)).transpose(0, 1)
    return torch.bmm(left.expand(2, -1, -1), halves).transpose(0, 1).flatten(1)


def _shared_badly(left: Tensor) -> bool:
    return left.is_cpu and left.dtype == torch.float32 and torch.get_num_threads() > 1 and len(left) <= FEW_ROWS
