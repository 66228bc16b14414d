"""Whole numbers in the feature store. Its half precision is exact up to 2,048, so each is kept as two digits."""

import torch
from torch import Tensor

DIGIT = 1024


def to_digits(numbers: Tensor) -> Tensor:
    return torch.cat([numbers // DIGIT, numbers % DIGIT], -1)


def from_digits(digits: Tensor) -> Tensor:
    high, low = digits.long().chunk(2, -1)
    return high * DIGIT + low
