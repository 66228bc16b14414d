"""Exchanges between ranks. In a single process each is the identity."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function


def _is_single_process() -> bool:
    return not (dist.is_available() and dist.is_initialized())


def gather_objects[T](value: T) -> list[T]:
    """Every rank's value, in rank order."""
    if _is_single_process():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sum_over_ranks(values: Tensor) -> Tensor:
    return values if _is_single_process() else _Sum.apply(values)


def gather_rows(rows: Tensor, start: int, total: int) -> Tensor:
    """(total, D), where this rank's `rows` begin at `start`. Gradients flow back to the rank that made each row."""
    return rows if _is_single_process() else sum_over_ranks(F.pad(rows, (0, 0, start, total - start - len(rows))))


class _Sum(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.contiguous().clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient)
