"""Greedy, sampling, beam search and lookahead, each written once for every decoder."""

from captionrl.decoding.decode import DecodeSettings, decode
from captionrl.decoding.sampling import Samples, sample

__all__ = ["DecodeSettings", "Samples", "decode", "sample"]
