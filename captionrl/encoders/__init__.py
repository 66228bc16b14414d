"""Frozen image encoders."""

from captionrl.encoders.encoder import Encoder, make_encoder
from captionrl.encoders.spec import PATCHES, READY, EncoderSpec

__all__ = ["PATCHES", "READY", "Encoder", "EncoderSpec", "make_encoder"]
