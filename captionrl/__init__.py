"""Captioning networks, decoding and metrics in plain PyTorch."""

lazy from captionrl.captioner import Captioner  # so that `captionrl --help` does not wait for torch

__all__ = ["Captioner"]
