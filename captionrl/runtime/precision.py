"""Which number format products use: bf16 where the hardware computes in it, and otherwise fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy import torch

AUTO, FULL, BF16 = "auto", "32-true", "bf16-mixed"  # Lightning's names


def has_bf16(device: torch.device | None = None) -> bool:
    """By default, of the GPU if there is one. Without it torch emulates bf16, which is slower than fp32."""
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def fastest_precision(device: torch.device) -> str:
    return BF16 if has_bf16(device) else FULL


@contextmanager
def full_precision() -> Iterator[None]:
    """Switches off a Trainer's mixed precision."""
    with torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False):
        yield
