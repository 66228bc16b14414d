"""What earlier versions wrote still opens, and what a later one writes is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from captionrl import Captioner
from captionrl.encoders import Encoder
from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS
from datamodules.features.store import FeatureStore
from experiments.training.folders import StageFolder

EXAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
EXPORTS = sorted(Path(__file__).parent.glob("export-*"))


@pytest.fixture(params=EXAMPLES, ids=lambda path: path.name)
def example(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "example")


def read(path):
    return json.loads(path.read_text())


def test_each_current_format_has_an_example():
    versions = [
        {
            "checkpoint": torch.load(each / "run/model.ckpt", weights_only=True)["format"],
            "run folder": read(each / "run/result.json")["format"],
            "feature store": read(each / "features/store.json")["format"],
        }
        for each in EXAMPLES
    ]
    studies = [read(path)["format"] for path in Path(__file__).parent.glob("study-*/study.json")]
    exports = [read(path / "captionrl.json")["format"] for path in EXPORTS]
    assert FORMAT_VERSIONS in [each | {"study": max(studies), "export": max(exports)} for each in versions]


@pytest.mark.parametrize("folder", EXPORTS, ids=lambda path: path.name)
def test_an_export_captions_as_the_run_that_it_came_from(folder):
    source = folder.with_name(folder.name.removeprefix("export-"))
    assert Captioner.load(folder, "cpu").caption(source / "image.png") == read(source / "expected.json")["caption"]


def test_a_checkpoint_alone_captions_an_image(example, tmp_path):
    alone = (example / "run/model.ckpt").rename(tmp_path / "alone.ckpt")
    assert Captioner.load(alone, "cpu").caption(example / "image.png") == read(example / "expected.json")["caption"]


def test_a_run_folder_counts_as_finished(example):
    result = StageFolder(example / "run").result()
    assert result["examples"][0]["caption"] == read(example / "expected.json")["caption"]
    assert result["step"] > 0 and "CIDEr" in result["val"]


def test_a_feature_store_holds_what_the_encoder_gives(example):
    store = FeatureStore(example / "features")
    (fresh,) = Encoder(store.encoder).encode([example / "image.png"])
    levels = [path.stem for path in store.folder.glob("*.index")]
    assert levels
    for level in levels:
        stored = store.reader(level, {0: read(example / "expected.json")["digest"]}).read([0]).vectors[0]
        torch.testing.assert_close(stored, fresh[level].half(), rtol=1e-2, atol=1e-2)


def test_newer_formats_are_refused(example):
    model = example / "run/model.ckpt"
    torch.save(torch.load(model, weights_only=True) | {"format": 999}, model)
    for name in ("run/result.json", "run/run.json", "features/store.json"):
        (example / name).write_text(json.dumps(read(example / name) | {"format": 999}))
    for kind, use in [
        ("checkpoint", lambda: Captioner.load(model)),
        ("run folder", StageFolder(example / "run").result),
        ("run folder", lambda: StageFolder(example / "run").begin({"seed": 0}, {}, {})),
        ("feature store", lambda: FeatureStore(example / "features").digests("pooled")),
    ]:
        with pytest.raises(UserError, match=f"is a {kind} of format 999.*Upgrade captionrl"):
            use()
