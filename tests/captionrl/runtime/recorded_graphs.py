"""A stand-in for CUDA graphs on a CPU. Like them, it repeats operators on the same memory, and no Python."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        assert operator.overloadpacket not in (torch.ops.aten.nonzero, torch.ops.aten._local_scalar_dense)
        result = operator(*arguments, **keywords or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *tree_map_only(torch.Tensor, _memory, (arguments, keywords or {}, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, arguments, keywords, kept in self.calls:
                for old, new in zip(tree_leaves(kept), tree_leaves(operator(*arguments, **keywords)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _memory(tensor):
    return tensor.data


@contextmanager
def capture(graph, **_):
    with fork_rng([]), graph:  # a real capture runs nothing, and so draws nothing
        yield


fork_rng = torch.random.fork_rng


def install(monkeypatch):
    stand_ins = {
        "CUDAGraph": RecordedGraph,
        "graph": capture,
        "stream": nullcontext,
        "mem_get_info": lambda _: (1, 1),
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(("graph_pool_handle", "Stream", "current_stream"), Mock()),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: fork_rng([]))
    monkeypatch.setattr("captionrl.runtime.cuda_graphs.DEVICE", "cpu")
    monkeypatch.setattr("captionrl.networks.layers.Dropout.forward", torch.nn.Dropout.forward)  # as on a GPU
