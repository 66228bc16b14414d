"""Trains the peer's LSTM recipe on a data set's stored features, and prints its validation CIDEr against its time.

    python -m benchmarks.peer_quality PEER DATA

The settings are those of its fc.yml and fc_rl.yml. A phase ends early when it has stopped gaining, SCST starts from the
best XE epoch, and the XE epochs after that one are not counted. It gets the features standardised, as our networks see
them. Time is the process's CPU time, so use one thread.
"""

import argparse
import copy
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from benchmarks.peer import Peer, PeerBatch
from captionrl.features import POOLED
from captionrl.metrics import score_captions
from captionrl.networks.layers import FEATURE_SPREAD
from datamodules.batch import Batch
from experiments.config.plan import plan
from experiments.training.runner import Runner

PATIENCE = 3  # epochs without a gain
XE_EPOCHS, SCST_EPOCHS = 30, 20


def epochs(peer: Peer, runner: Runner, scst: bool) -> Iterator[tuple[float, float]]:
    """Each epoch's validation CIDEr and seconds."""
    data = runner.builder(runner.stages[0]).datamodule([POOLED])
    validation, loader = list(data.val_dataloader()), data.train_dataloader()
    pooled = torch.cat([peer.batch(batch).pooled for batch in loader])
    centre, scale = pooled.mean(0), FEATURE_SPREAD / pooled.var(0).mean().sqrt()

    def standardised(batches: Iterable[Batch]) -> list[PeerBatch]:
        return [batch._replace(pooled=(batch.pooled - centre) * scale) for batch in map(peer.batch, batches)]

    references, ready = [texts for batch in validation for texts in batch.texts], standardised(validation)
    for epoch in range(SCST_EPOCHS if scst else XE_EPOCHS):
        peer.set_rate(5e-5 if scst else 5e-4 * 0.8 ** (epoch // 3))
        peer.model.ss_prob = 0 if scst else min(0.05 * (epoch // 5), 0.25)
        loader.sampler.set_epoch(epoch)
        batches, start = standardised(loader), time.process_time()
        for batch in batches:
            peer.step(batch, scst)
        yield score_captions(peer.captions(ready), references, ["cider"]).corpus["CIDEr"], time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path)
    parser.add_argument("data")
    arguments = parser.parse_args()
    runner = Runner(plan("mlpr-row1", {"data": arguments.data, "size": "small", "batch_size": 10}))
    peer = Peer(arguments.peer, runner.prepare(), "cnn-rnn")
    peer.load_document_frequencies()
    best, best_seconds = 0.0, 0.0
    for phase in ("XE", "SCST"):
        seconds, waited = best_seconds, 0
        for epoch, (cider, took) in enumerate(epochs(peer, runner, phase == "SCST"), 1):
            seconds, waited = seconds + took, waited + 1
            print(f"{phase} epoch {epoch}: val CIDEr {cider:.4f} after {seconds:.0f} s", flush=True)
            if cider > best:
                best, best_seconds, waited = cider, seconds, 0
                kept = copy.deepcopy([peer.model.state_dict(), peer.optimiser.state_dict()])
            if waited == PATIENCE:
                break
        peer.model.load_state_dict(kept[0])
        peer.optimiser.load_state_dict(kept[1])
    print(f"Best: val CIDEr {best:.4f} after {best_seconds:.0f} s")


if __name__ == "__main__":
    main()
