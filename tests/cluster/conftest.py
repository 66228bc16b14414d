import pytest

from tests.cluster.harness import Command


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Keys for a run of six batches an epoch on the CPU."""
    return ["size=tiny", f"cache_dir={tmp_path_factory.mktemp('cache')}", "trainer.accelerator=cpu", "--json"]


@pytest.fixture
def train(tiny, tmp_path):
    def start(recipe, *keys, runs="runs", env=None, **options):
        env = {"WANDB_MODE": "disabled"} | (env or {})
        return Command("train", recipe, *tiny, f"runs_dir={tmp_path / runs}", *keys, env=env, **options)

    return start
