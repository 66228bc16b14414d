"""Decoders, and the auxiliary networks that score their captions."""
