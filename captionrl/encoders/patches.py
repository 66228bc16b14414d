"""An encoder with no weights, for the generated scenes and for smoke tests."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CELLS = 4
ORIENTATIONS = 8


class PatchStatistics(nn.Module):
    """Histograms of colours and edge directions in each cell of the image, with the cell's position."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # (B, 3, H, W) in [0, 1]
        votes = torch.cat([_colour_votes(pixels), _edge_votes(pixels)], 1)
        fine, grid, quarters = (F.adaptive_avg_pool2d(votes, side).sqrt() for side in (2 * CELLS, CELLS, 2))
        return quarters.flatten(1), _with_position(grid), _with_position(fine)


def _colour_votes(pixels: Tensor) -> Tensor:
    """Each pixel's nearest corner of the RGB cube, one-hot."""
    red, green, blue = (pixels > 0.5).long().unbind(1)
    return F.one_hot(4 * red + 2 * green + blue, 8).movedim(-1, 1).float()


def _edge_votes(pixels: Tensor) -> Tensor:
    down, across = torch.gradient(pixels.amin(1), dim=(1, 2))
    angles = torch.arange(ORIENTATIONS, device=pixels.device)[:, None, None] * (2 * math.pi / ORIENTATIONS)
    closeness = torch.cos(torch.atan2(down, across)[:, None] - angles).clamp_min(0) ** 16
    return 16 * closeness * torch.hypot(down, across)[:, None]


def _with_position(cells: Tensor) -> Tensor:
    """Append each cell's row and column to its channels, as one-hot vectors scaled by 0.5."""
    images, _, side, _ = cells.shape
    one_hot = 0.5 * torch.eye(side, device=cells.device)
    row, column = one_hot[:, :, None], one_hot[:, None, :]
    return torch.cat([cells, row.expand(images, -1, -1, side), column.expand(images, -1, side, -1)], 1)
