"""Frozen image encoders."""

from captionrl.encoders.encoder import Encoder
from captionrl.encoders.spec import PATCHES, READY, EncoderSpec

__all__ = ["PATCHES", "READY", "Encoder", "EncoderSpec"]
