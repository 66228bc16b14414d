"""Which devices work on fixed shapes.

A CPU's time goes into arithmetic, so there a caption leaves the batch when it ends. On a GPU, learning which captions
have ended makes the host wait. So every caption stays to the length limit, and a mask hides what follows its end.
"""

import torch

FIXED_SHAPE_DEVICES = ("cuda",)
LONGEST = 64  # tokens; padding every caption to a rare long one would cost more than waiting does


def has_fixed_shapes(device: torch.device, length: int = 0) -> bool:
    return device.type in FIXED_SHAPE_DEVICES and length <= LONGEST
