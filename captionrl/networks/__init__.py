"""Decoders, and the networks that judge their captions."""
