import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from captionrl import Captioner
from captionrl.encoders import Encoder, EncoderSpec
from captionrl.errors import UserError
from datamodules.sources.scenes import write_scenes
from experiments import export, train
from tests.captionrl.pretrained.families import save


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return sorted(write_scenes(tmp_path_factory.mktemp("scenes"), 8).rglob("*.png"))


@pytest.fixture(scope="module")
def exported(mlpr_run, tmp_path_factory):
    return export(mlpr_run, tmp_path_factory.mktemp("exports") / "scenes-model")


def printed_by_the_card(folder, photos, capsys):
    """What each of the card's programs prints for the photos."""
    results = []
    for program in re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL):
        capsys.readouterr()
        for photo in photos:
            exec(program.replace(repr(folder.name), repr(str(folder))).replace("photo.jpg", str(photo)), {})
        results.append(capsys.readouterr().out)
    return results


def assert_no_path_in(folder, tmp_path):
    for file in folder.iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file


def test_an_exported_folder_captions_as_its_run(mlpr_run, exported, photos, command, capsys, tmp_path):
    expected = Captioner.load(mlpr_run).caption(photos)
    assert len(set(expected)) > 1
    assert printed_by_the_card(exported, photos, capsys) == ["\n".join(expected) + "\n"]
    assert [row["caption"] for row in command("caption", exported, *photos, "--json").json] == expected
    assert {file.name for file in exported.iterdir()} == {"README.md", "captionrl.json", "captionrl.safetensors"}
    assert len({file.stat().st_mode for file in exported.iterdir()}) == 1
    assert_no_path_in(exported, tmp_path)


def test_the_card_has_the_data_and_the_scores(mlpr_run, exported):
    card, result = (exported / "README.md").read_text(), json.loads((mlpr_run / "result.json").read_text())
    assert f"| `CIDEr` | {result['val']['CIDEr']:.3f} |" in card
    assert "| data | `scenes` |" in card and "for validation" in card and "`cider × " in card


@pytest.mark.parametrize(
    ("family", "keys"),
    [("smolvlm", {}), ("smolvlm", {"lora": None, "beam_size": 1}), ("qwen", {}), ("blip", {"prompt": ""})],
)
@pytest.mark.slow
def test_transformers_alone_gives_the_same_captions(family, keys, tiny, photos, tmp_path, capsys):
    base = save(family, tmp_path / "base")
    run = train("vlm-xe", tiny | keys | {"model": base, "scene_count": 8, "trainer.max_steps": 4, "max_length": 6})
    expected = Captioner.load(run).caption(photos[:2])
    folder = export(run, tmp_path / "tuned")
    shutil.rmtree(base)
    assert printed_by_the_card(folder, photos[:2], capsys) == ["\n".join(expected) + "\n"] * 2
    assert_no_path_in(folder, tmp_path)


def test_a_file_of_encoder_weights_and_tied_embeddings_go_along(tiny, photos, tmp_path):
    weights = Encoder(EncoderSpec("test_resnet", "random")).backbone.model.state_dict()
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, tmp_path / "mine.safetensors")
    keys = {"encoder": "test_resnet", "encoder_weights": tmp_path / "mine.safetensors", "decoder.tie_embeddings": True}
    run = train("pretrain-xe", tiny | keys | {"scene_count": 8, "trainer.max_steps": 1})
    before = Captioner.load(run).explain(photos[0])
    folder = export(run, tmp_path / "model").rename(tmp_path / "moved")
    (tmp_path / "mine.safetensors").unlink()
    after = Captioner.load(folder).explain(photos[0])
    assert after.caption == before.caption
    torch.testing.assert_close(after.attention, before.attention)
    assert_no_path_in(folder, tmp_path)


def test_a_hub_id_is_found_in_the_hubs_cache(exported, photos, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--someone--captioner"
    shutil.copytree(exported, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Captioner.load("someone/captioner").caption(photos) == Captioner.load(exported).caption(photos)
    with pytest.raises(UserError, match="no exported model of that name"):
        Captioner.load("someone/other")


def test_nothing_is_overwritten_and_an_export_is_no_run(mlpr_run, exported, command):
    assert "There already is" in command("export", mlpr_run, "-o", exported).err
    assert "only captions images" in command("evaluate", exported).err


@pytest.mark.parametrize("name", ["captionrl.json", "captionrl.safetensors"])
def test_a_damaged_export_is_named(exported, tmp_path, name):
    file = Path(shutil.copytree(exported, tmp_path / "copy"), name)
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    with pytest.raises(UserError, match="damaged"):
        Captioner.load(file.parent)


def test_a_path_among_your_decoders_settings_is_left_out(tiny, tmp_path):
    source = "from captionrl.networks.decoders.lstm import FedLstm\n\nclass Mine(FedLstm):\n"
    source += "    def __init__(self, settings, shapes, vectors):\n        super().__init__(settings, shapes)\n"
    (tmp_path / "mine.py").write_text(source)
    decoder = {"decoder": f"{tmp_path}/mine.py:Mine"}
    run = train("pretrain-xe", tiny | decoder | {"decoder.vectors": f"{tmp_path}/glove.txt", "trainer.max_steps": 1})
    assert_no_path_in(folder := export(run, tmp_path / "model", decoder), tmp_path)
    assert Captioner.load(folder, **decoder).decoder.settings.options == {"vectors": "glove.txt"}
