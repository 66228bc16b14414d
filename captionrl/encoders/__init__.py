"""Frozen image encoders."""

from captionrl.encoders.encoder import PATCHES, READY, Encoder, EncoderSpec

__all__ = ["PATCHES", "READY", "Encoder", "EncoderSpec"]
