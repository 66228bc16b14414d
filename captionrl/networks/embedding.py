"""MLPR's visual-semantic embedding: its sentence policy (Eq. 2) and its vision-language reward (Eq. 3)."""

from torch import Tensor, nn

from captionrl.features import POOLED, Features
from captionrl.networks.base import Network, Shapes
from captionrl.networks.layers import ImageMap
from captionrl.networks.reader import CaptionReader, ReaderSettings, l2_normalise
from captionrl.networks.stepwise import StepLinear


class EmbeddingNetwork(Network):
    levels = (POOLED,)

    def __init__(self, settings: ReaderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.reader = CaptionReader(settings, shapes.vocabulary)
        self.image_map = ImageMap(POOLED, shapes, settings.width, settings.dropout)
        self.caption_map = StepLinear(settings.hidden, settings.width)

    def start_neutral(self) -> None:
        """Give every caption the same embedding, so that an untrained lookahead changes no word."""
        nn.init.zeros_(self.caption_map.weight)

    def embed_images(self, features: Features) -> Tensor:  # (B, J)
        return l2_normalise(self.image_map(features).vectors[:, 0])

    def embed_states(self, hidden: Tensor) -> Tensor:
        return l2_normalise(self.caption_map(hidden))

    def embed_captions(self, captions: Tensor) -> Tensor:  # (N, T) to (N, J)
        return self.embed_states(self.reader.last(captions))

    def similarity(self, features: Features, captions: Tensor) -> Tensor:
        """(B, S), the cosine of each of (B, S, T) whole captions with its image."""
        embedded = self.embed_captions(captions.flatten(0, 1)).unflatten(0, captions.shape[:2])
        return (embedded * self.embed_images(features)[:, None]).sum(-1)

    def prefix_similarity(self, features: Features, captions: Tensor) -> Tensor:
        """(B, S, T + 1), c_t after t tokens. c_0 is after BOS alone, and padding gets 0."""
        images, samples, length = captions.shape
        hidden, packed = self.reader(captions.flatten(0, 1))
        image = self.embed_images(features).index_select(0, packed.places // (samples * (length + 1)))
        return packed.unpack((self.embed_states(hidden) * image).sum(1)).view(images, samples, length + 1)
