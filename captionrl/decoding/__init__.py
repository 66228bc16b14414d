"""Greedy decoding, beam search, lookahead, ensembles and minimum risk, each written once for every policy."""

from captionrl.decoding.decode import decode, decode_candidates
from captionrl.decoding.ensemble import Ensemble
from captionrl.decoding.settings import DecodeSettings

__all__ = ["DecodeSettings", "Ensemble", "decode", "decode_candidates"]
