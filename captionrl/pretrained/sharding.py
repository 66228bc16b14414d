"""Spreads a pretrained model's frozen layers over the ranks with FSDP. Each rank keeps the whole adapter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import fully_shard

from captionrl.runtime.ranks import sum_over_ranks


def shard_layers(copies: Sequence[Sequence[nn.Module]], device: torch.device) -> None:
    """Each of `copies` is one policy's layers. They go to the device one at a time, so the whole never has to fit."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for same_layers in zip(*copies, strict=True):
        for layer in same_layers:
            adapter = {weight for name, weight in layer.named_parameters() if "lora_" in name}
            fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapter)


@contextmanager
def in_lockstep(language_model: nn.Module, idle_pass: Callable[[], object], device: torch.device) -> Iterator[None]:
    """A sharded layer needs every rank in each forward pass, but the ranks' captions end at different steps.

    So each pass is announced, and a rank that has finished makes idle passes until all have.
    """

    def count_busy_ranks(is_busy: bool) -> int:
        return int(sum_over_ranks(torch.tensor(int(is_busy), device=device)))

    def announce(*_: object) -> None:
        count_busy_ranks(True)

    with language_model.register_forward_pre_hook(announce):
        yield
    with torch.no_grad():
        while count_busy_ranks(False):
            idle_pass()
