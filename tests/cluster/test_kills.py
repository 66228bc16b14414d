import random
import shutil
from signal import SIGKILL

import pytest
import torch

from captionrl.checkpoint import Checkpoint
from datamodules.features import extraction
from datamodules.features.store import FeatureStore
from tests.cluster.harness import Trip, assert_same_stage

pytestmark = pytest.mark.kills
KILLS = 20
KEYS = ["rl-mlpr", "rewards.sn.weight=0.3", "ren.gamma=15", "save_minutes=0", "trainer.log_every_n_steps=2"]


def moments(seed):
    """Seconds until the kill. They shorten whenever the work finishes first, so any machine gets its twenty."""
    rng, longest = random.Random(seed), 0.4
    while True:
        if (yield rng.uniform(0.001, longest)):
            longest *= 0.8


@pytest.mark.parametrize("recipe", ["pretrain-xe", "pretrain-embedding", "pretrain-sn", "rl-mlpr"])
def test_twenty_kills_in_a_stage(train, tmp_path, recipe):
    keys = KEYS if recipe == "rl-mlpr" else [recipe, *KEYS[3:]]
    folder = train(*keys).wait().folders[recipe]
    unbroken = folder.rename(tmp_path / "unbroken")
    kills, finished, delays = 0, None, moments(recipe)
    while kills < KILLS:
        trip = Trip("experiments.training.folders.StageFolder.begin", 1, SIGKILL, delay=delays.send(finished))
        train(*keys, prepare=[trip]).wait(0, -SIGKILL)
        for checkpoint in folder.glob("*.ckpt"):
            assert Checkpoint.load(checkpoint).networks
        assert len(list(folder.glob(".*.partial"))) <= 1
        if finished := (folder / "result.json").exists():
            (folder / "resume.ckpt").unlink(missing_ok=True)
            assert_same_stage(folder, unbroken)
            shutil.rmtree(folder)
        kills += not finished
    train(*keys).wait()
    assert_same_stage(folder, unbroken)


def write_each_image(_):
    extraction.IMAGES_PER_WRITE = 1


def features(cache):
    stores = [FeatureStore(folder) for folder in cache.glob("features/*")]
    return {
        (index.stem, digest): store.reader(index.stem, {0: digest}).read([0]).vectors
        for store in stores
        for index in store.folder.glob("*.index")
        for digest in store.digests(index.stem)
    }


def test_twenty_kills_in_extraction(train, tmp_path):
    keys = ["pretrain-xe", "decoder=haf", f"cache_dir={tmp_path / 'cache'}", "trainer.max_steps=1"]
    train(*keys).wait()
    unbroken = features(tmp_path / "cache")
    kills, finished, delays = 0, True, moments("extraction")
    next(delays)
    while kills < KILLS:
        if finished:
            shutil.rmtree(tmp_path / "cache" / "features")
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        trip = Trip("datamodules.features.store.FeatureStore.append", 1, SIGKILL, delay=delays.send(finished) / 4)
        train(*keys, prepare=[write_each_image, trip]).wait(0, -SIGKILL)
        kept = features(tmp_path / "cache")
        assert all(torch.equal(vectors, unbroken[key]) for key, vectors in kept.items())
        finished = len(kept) == len(unbroken)
        kills += not finished
    train(*keys).wait()
    assert features(tmp_path / "cache").keys() == unbroken.keys()
