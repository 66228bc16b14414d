"""Captioning networks, decoding and metrics in plain PyTorch."""
