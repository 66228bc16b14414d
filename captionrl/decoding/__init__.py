"""Greedy, sampling, beam search, lookahead, ensembles and minimum risk, each written once for every decoder."""

from captionrl.decoding.decode import decode, decode_candidates
from captionrl.decoding.ensemble import Ensemble
from captionrl.decoding.sampling import Samples, sample
from captionrl.decoding.settings import DecodeSettings

__all__ = ["DecodeSettings", "Ensemble", "Samples", "decode", "decode_candidates", "sample"]
