"""Captioning networks, decoding and metrics in plain PyTorch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captionrl.captioner import Captioner

__all__ = ["Captioner"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `captionrl --help` does not wait for torch."""
    if name == "Captioner":
        from captionrl.captioner import Captioner

        return Captioner
    raise AttributeError(f"module 'captionrl' has no attribute '{name}'")
