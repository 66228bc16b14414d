"""Run by test_modules.py: scores a share of some captions on each of several ranks, and saves what each got."""

import json
import multiprocessing
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DistributedSampler

from captionrl.metrics.modules import CaptionScores


def score_share(rank, ranks, folder, predictions, references):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    padded, lopsided = CaptionScores(), CaptionScores()
    for image in DistributedSampler(predictions, shuffle=False):
        padded.update([predictions[image]], [references[image]], torch.tensor([image]))
    if rank == 1:
        lopsided.update(predictions, references)
    results = [{name: value.item() for name, value in metric.compute().items()} for metric in (padded, lopsided)]
    Path(folder, f"{rank}of{ranks}.json").write_text(json.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    captions = json.load(sys.stdin)
    for ranks in (2, 3, 4):
        # Forking this fresh process spares each rank its own imports.
        arguments = [(rank, ranks, sys.argv[1], *captions) for rank in range(ranks)]
        with multiprocessing.get_context("fork").Pool(ranks) as pool:
            pool.starmap(score_share, arguments, chunksize=1)
