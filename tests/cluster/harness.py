"""Runs the command line in real processes. They fork from a parent that has done the imports, which take 5 s."""

import functools
import itertools
import json
import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from captionrl.checkpoint import Checkpoint
from experiments import cli

PATIENCE = 240  # seconds until a hang counts as one
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["experiments.training.runner", "experiments.evaluation.split_scores", "experiments.cli.commands", "torch._dynamo"]
)
BIN = Path(sys.executable).parent


@dataclass
class Trip:
    """At the nth call of a function, on one rank or all, send the process a signal or call `action`."""

    function: str
    call: int
    action: int | Callable[[], object]
    rank: int | None = None
    delay: float = 0.0

    def __call__(self, rank):
        if self.rank not in (None, rank):
            return
        place, _, name = self.function.rpartition(".")
        owner, calls = pkgutil.resolve_name(place), itertools.count(1)
        original = getattr(owner, name)
        act = self.action if callable(self.action) else functools.partial(os.kill, os.getpid(), self.action)

        @functools.wraps(original)
        def tripped(*args, **kwargs):
            if next(calls) == self.call:
                threading.Timer(self.delay, act).start() if self.delay else act()
            return original(*args, **kwargs)

        setattr(owner, name, tripped)


class Command:
    """`captionrl ARGUMENTS` on each rank. Each of `prepare` is first called with the rank, inside its process."""

    def __init__(self, *arguments, ranks=1, prepare=(), env=None):
        self.logs = tempfile.TemporaryDirectory()
        arguments, env = [str(argument) for argument in arguments], {**os.environ, **(env or {})}
        environments = [env]
        if ranks > 1:
            arguments.append(f"trainer.devices={ranks}")
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            environments = [env | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]
        self.processes = [
            CONTEXT.Process(target=_main, args=(arguments, env, prepare, rank, self.logs.name))
            for rank, env in enumerate(environments)
        ]
        for process in self.processes:
            process.start()

    def wait(self, *expected):
        for process in self.processes:
            process.join(PATIENCE)
        self.statuses = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        assert set(self.statuses) <= set(expected or [0]), f"{self.statuses}\n{self.errors}"
        return self

    @property
    def errors(self):
        path = Path(self.logs.name, "stderr")
        return path.read_text() if path.exists() else ""

    @property
    def json(self):
        return json.loads(Path(self.logs.name, "stdout").read_text())

    @property
    def folders(self):
        return {stage["name"]: Path(stage["dir"]) for stage in self.json["stages"]}


def _main(arguments, env, prepare, rank, logs):
    os.environ.clear()
    os.environ.update({name: value for name, value in env.items() if value is not None})
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    torch.set_num_threads(1)
    for step in prepare:
        step(rank)
    sys.argv = ["captionrl", *arguments]
    cli.main()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rows(folder):
    return [json.loads(line) for line in (folder / "curves.jsonl").read_text().splitlines()]


def weights(path):
    networks = Checkpoint.load(path).networks
    return {f"{role}.{name}": value for role, net in networks.items() for name, value in net.state_dict().items()}


def assert_same_stage(folder, expected):
    """The same weights, curves and result, bit for bit. Only the clock may differ."""
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=0)
    curves, results = [], []
    for each in (folder, expected):
        curves.append([row | {"images-per-second": None} for row in rows(each)])
        results.append(json.loads((each / "result.json").read_text()) | {"seconds": None})
    assert curves[0] == curves[1]
    assert results[0] == results[1]
    assert not list(folder.glob(".*.partial")) and not (folder / "resume.ckpt").exists()
