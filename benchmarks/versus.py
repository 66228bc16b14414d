"""The same work done by the peer and by us, in turns."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.measure import header, isolated, row, seconds_of
from benchmarks.peer import MODELS, Peer, PeerBatch, silenced
from benchmarks.steps import BATCHES, STILL, WARMING, Bench, Timing, time_stage
from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, decode
from captionrl.features import GRID, POOLED
from captionrl.runtime.allocator import keep_freed_memory
from captionrl.runtime.precision import FULL
from datamodules.datamodule import CaptionDataModule
from experiments.config.plan import plan
from experiments.training.runner import Runner
from rewards.registry import REWARDS, RewardSettings
from rewards.rollout import Rollout

RECURRENT = ("cnn-rnn", "topdown")
STEPS = [*(("SCST", decoder) for decoder in MODELS), *(("XE", decoder) for decoder in RECURRENT)]


def compare(bench: Bench, checkout: Path, turns: int) -> None:
    for decoder in MODELS:
        isolated(warm_peer, bench, checkout, decoder)
    as_it_comes, like_ours = replace(bench, precision=FULL, same_allocator=False), replace(bench, same_allocator=True)
    ratios = "times as fast", "with our precision and allocator"
    header("step", "images", "words: peer, ours", "peer", "ours", *ratios, "memory: peer, ours")
    for method, decoder in STEPS:
        stage = isolated(bench.stage, method, decoder)
        for images in BATCHES:
            timings = [
                (
                    isolated(time_peer, as_it_comes, checkout, method, decoder, images),
                    isolated(time_peer, like_ours, checkout, method, decoder, images),
                    isolated(time_stage, bench, *stage, images),
                )
                for _ in range(turns)
            ]
            peer, helped, ours = (sorted(side)[(turns - 1) // 2] for side in zip(*timings, strict=True))
            words = f"{peer.words:.1f}, {ours.words:.1f}" if peer.words else ""
            times = *_times(peer.seconds, ours.seconds), f"{helped.seconds / ours.seconds:.1f}"
            row(f"{method}, {decoder}", images, words, *times, f"{peer.megabytes:.0f}, {ours.megabytes:.0f} MB")
    header("work", "images", "peer", "ours", "times as fast")
    for decoder in RECURRENT:
        isolated(compare_parts, bench, checkout, decoder)


def _load(bench: Bench, checkout: Path, decoder: str, images: int) -> tuple[Peer, CaptionDataModule]:
    if bench.same_allocator:
        keep_freed_memory()
    runner = Runner(plan("pretrain-xe", bench.keys | {"batch_size": images}))
    data = runner.builder(runner.stages[0]).datamodule([POOLED] if decoder == "cnn-rnn" else [POOLED, GRID])
    peer = Peer(checkout, data.data, decoder, bench.device)
    if (weights := bench.folder / f"peer-{decoder}.pt").exists():
        peer.model.load_state_dict(torch.load(weights, mmap=True))
    return peer, data


def warm_peer(bench: Bench, checkout: Path, decoder: str) -> None:
    """As `Bench.policy` does for ours."""
    if not (weights := bench.folder / f"peer-{decoder}.pt").exists():
        peer, data = _load(bench, checkout, decoder, WARMING.images)
        for step, batch in enumerate(islice(data.train_dataloader(), WARMING.steps)):
            peer.set_rate(2 * WARMING.rate * min((step + 1) / 5, 1 - step / WARMING.steps))
            peer.step(peer.batch(batch), scst=False)
        torch.save(peer.model.state_dict(), weights)


def time_peer(bench: Bench, checkout: Path, method: str, decoder: str, images: int) -> Timing:
    idle, (peer, data), seconds = bench.peak_megabytes(), _load(bench, checkout, decoder, images), []
    peer.load_document_frequencies()
    peer.set_rate(STILL)
    with torch.autocast(bench.device, torch.bfloat16, enabled="bf16" in bench.precision):
        for batch in map(peer.batch, islice(data.train_dataloader(), bench.warm_up + bench.steps)):
            start = bench.now()
            peer.step(batch, scst=method == "SCST")
            seconds.append(bench.now() - start)
            torch.clear_autocast_cache()
    megabytes = bench.peak_megabytes() - idle
    words = float(_peer_samples(peer, batch).count_nonzero(1).float().mean()) if method == "SCST" else None
    return Timing(fmean(seconds[bench.warm_up :]), megabytes, words)


def compare_parts(bench: Bench, checkout: Path, decoder: str) -> None:
    model = Checkpoint.load(Path(bench.policy(decoder)))
    policy, beam = model.networks["decoder"].to(bench.device), DecodeSettings(3, max_length=20)
    for images in BATCHES:
        peer, data = _load(bench, checkout, decoder, images)
        batch = next(iter(data.train_dataloader()))
        theirs, batch = peer.batch(batch), batch.to(torch.device(bench.device))
        work: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
            f"beam of 3, {decoder}": (
                lambda peer=peer, theirs=theirs: peer.decode(theirs, beam_size=3, sample_n=1),
                lambda batch=batch: decode(policy, batch.features, beam),
            )
        }
        if decoder == "cnn-rnn":
            peer.load_document_frequencies()
            reward = REWARDS["cider"].make(RewardSettings(), data.data.corpus, None).to(bench.device)
            with torch.no_grad():
                tokens = policy.sample(batch.features, 6, 20).tokens
            ids = peer.ids(tokens)
            work["CIDEr-D of five samples and a baseline"] = (
                lambda peer=peer, ids=ids, theirs=theirs: peer.rewards.get_self_critical_reward(
                    ids[:, 0], theirs.references, ids[:, 1:].flatten(0, 1), peer.options
                ),
                lambda reward=reward, batch=batch, tokens=tokens: [
                    reward(Rollout(part, batch, policy.tokenizer)).tolist() for part in tokens.split([1, 5], 1)
                ],
            )
        for name, sides in work.items():
            with silenced():
                times = [[seconds_of(side) for side in sides] for _ in range(7)]
            row(name, images, *_times(*map(median, zip(*times, strict=True))))


def _peer_samples(peer: Peer, batch: PeerBatch) -> torch.Tensor:
    return peer.decode(batch, sample_method="sample", sample_n=5)


def _times(peer: float, ours: float) -> list[str]:
    return [f"{1000 * peer:.1f} ms", f"{1000 * ours:.1f} ms", f"{peer / ours:.1f}"]
