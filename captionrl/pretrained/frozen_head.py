"""Log-probabilities through an output head that does not train, with no logits kept for the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from captionrl.policies import Distribution


def frozen_head_log_probs(
    head: Callable[[Tensor], Tensor], outputs: Tensor, targets: Tensor, distribution: Distribution, smoothing: float
) -> Tensor:
    """(N,), from the head's (N, D) inputs.

    A token's gradient by its input is only D numbers. It is taken here, while the (N, V) softmax is at hand.
    """
    inputs = outputs.detach().requires_grad_(outputs.requires_grad)
    logits, column = head(inputs), targets[:, None]
    of_all = distribution.log_probs(logits.detach(), targets)
    chosen = of_all.gather(1, column)[:, 0]
    if smoothing:
        chosen = chosen.lerp(of_all.mean(1), smoothing)
    if not logits.requires_grad:
        return chosen
    # By the logits, the gradient is (target − p) / temperature, where a smoothed target is spread over all tokens.
    residual = of_all.exp_().scatter_add_(1, column, of_all.new_full(column.shape, smoothing - 1))
    if smoothing:
        residual -= smoothing / residual.shape[1]
    (slope,) = torch.autograd.grad(logits, inputs, residual)
    return chosen - ((outputs - outputs.detach()) * slope).sum(1, dtype=chosen.dtype) / distribution.temperature
