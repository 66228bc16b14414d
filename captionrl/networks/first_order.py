"""A guard for the hand-written backward passes, which cannot themselves be differentiated."""

import torch


def refuse_second_derivative() -> None:
    """Raise an error. With `once_differentiable` instead, a gradient penalty could silently miss these terms."""
    if torch.is_grad_enabled():
        raise NotImplementedError("captionrl's decoders give first derivatives only, so create_graph must be False.")
