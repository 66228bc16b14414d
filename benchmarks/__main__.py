"""Times captionrl on generated data and prints Markdown tables. docs/speed.md gives the method."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import coco_scale, commands, pretrained, python_api, shards, steps, versus
from benchmarks.measure import isolated
from benchmarks.workload import write_workload
from captionrl.runtime.precision import fastest_precision

SECTIONS = {
    "steps": steps.time_steps,
    "commands": commands.time_commands,
    "python": python_api.time_python,
    "extraction": commands.time_extraction,
    "scale": coco_scale.time_preparation,
    "shards": shards.time_shards,
}
ON_REQUEST = {"million": shards.time_a_million}


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=SECTIONS | ON_REQUEST, default=SECTIONS, help="the sections to run"
    )
    parser.add_argument("--peer", type=Path, help="a checkout of ImageCaptioning.pytorch, to time beside ours")
    parser.add_argument("--pretrained", action="store_true", help="time a pretrained model, which is downloaded")
    parser.add_argument("--trl", action="store_true", help="the same, and TRL beside it, which you must install")
    parser.add_argument("--same-allocator", action="store_true", help="give TRL our setting of malloc")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each measurement")
    parser.add_argument("--turns", type=int, default=1, help="times that the peer and we take turns")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=("32-true", "bf16-mixed"), help="by default, the device's fastest")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the generated data and models for next time")
    arguments = parser.parse_args()
    os.environ.setdefault("WANDB_MODE", "offline")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        precision = arguments.precision or fastest_precision(torch.device(arguments.device))
        print(f"In {precision} on {arguments.device}, with torch {torch.__version__}.")
        bench = steps.Bench(folder, arguments.steps, arguments.device, precision, arguments.same_allocator)
        if arguments.pretrained or arguments.trl:
            pretrained.time_pretrained(bench, arguments.trl)
        if (arguments.only or arguments.peer) and not (folder / "data" / "dataset_coco.json").exists():
            isolated(write_workload, folder / "data")
        if arguments.peer:
            versus.compare(bench, arguments.peer, arguments.turns)
        for name in arguments.only:
            (SECTIONS | ON_REQUEST)[name](bench)


if __name__ == "__main__":
    main()
