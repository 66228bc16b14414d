"""Random changes to training images that leave their captions true: so no mirroring, and no change of hue."""

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_SIDE = 0.8  # of a crop; a caption may mention things near the edges
LIGHT_RANGE = 0.2  # brightness and contrast vary by this share


def augmented(images: Tensor) -> Tensor:
    """Each of (B, 3, H, W) images between 0 and 1 gets its own crop and light. torchvision's would share one."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(images), *shape, device=images.device).uniform_(low, high)

    sides = uniform(SMALLEST_SIDE, 1, 2)
    centres = uniform(-1, 1, 2) * (1 - sides)
    with torch.autocast(images.device.type, enabled=False):  # bf16 would round the places to whole pixels
        places = F.affine_grid(torch.cat([sides.diag_embed(), centres[..., None]], 2), list(images.shape), False)
        cropped = F.grid_sample(images, places, padding_mode="border", align_corners=False)
    brightness, contrast = (uniform(1 - LIGHT_RANGE, 1 + LIGHT_RANGE, 1, 1, 1) for _ in range(2))
    mean = cropped.mean((1, 2, 3), keepdim=True)
    return (((cropped - mean) * contrast + mean) * brightness).clamp(0, 1)
