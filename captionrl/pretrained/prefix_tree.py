"""Each image's captions as a tree, so that a beginning that several share goes through the model once."""

import torch
import torch.nn.functional as F
from torch import Tensor


class PrefixTree:
    """Of (B, R, T) captions. Its M nodes are the distinct prefixes that a token follows, image by image."""

    def __init__(self, captions: Tensor, real: Tensor) -> None:
        is_fed = F.pad(real[..., 1:], (0, 1))  # a caption's last token predicts nothing
        same_prefix = (captions[:, :, None] == captions[:, None]).cummin(3).values  # (B, R, R, T)
        owner = (same_prefix & is_fed[:, None]).byte().argmax(2)  # the first caption that feeds this prefix
        is_node = is_fed & (owner == torch.arange(captions.shape[1], device=captions.device)[:, None])
        self.image, caption, self.depth = is_node.nonzero(as_tuple=True)  # each (M,)
        self.tokens = captions[is_node]

        # A token is predicted by the node before it. The first by its prompt, whose B outputs come before the nodes'.
        images = torch.arange(len(captions), device=captions.device)[:, None, None]
        node = (is_node.flatten().cumsum(0) - 1).view_as(captions).gather(1, owner)
        self.predictors = torch.cat([images.expand_as(node[..., :1]), len(captions) + node[..., :-1]], 2)[real]

        counts = is_node.sum((1, 2))
        self.filled = (
            torch.arange(int(counts.max()), device=captions.device) < counts[:, None]
        )  # (B, W), a row an image
        caption, depth = (self.filled.long().masked_scatter(self.filled, each) for each in (caption, self.depth))
        on_same_path = same_prefix[images, caption[:, :, None], caption[:, None], depth[:, None]]
        self.sees = on_same_path & (depth[:, None] <= depth[:, :, None]) & self.filled[:, None]  # (B, W, W)
