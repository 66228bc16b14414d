import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from captionrl import Captioner
from captionrl.encoders import Encoder, EncoderSpec
from captionrl.errors import UserError
from experiments.training.runner import train


@pytest.mark.parametrize(
    ("name", "size", "shapes"),
    [
        ("resnet10t", 64, [(1, 512), (4, 512), (9, 256)]),  # the finer grid is 4 × 4 before it is averaged down
        ("test_vit", 32, [(1, 64), (4, 64), (4, 64)]),  # built for 160 pixels
        ("dla46x_c", 64, [(1, 256), (4, 256), (9, 128)]),  # gives its stages only as a feature extractor
        ("vit_pwee_patch16_reg1_gap_256", 32, [(1, 256), (4, 256), (4, 256)]),  # a register, and no class token
        ("swin_tiny_patch4_window7_224", 64, [(1, 768), (4, 768), (9, 384)]),  # works with its channels last
    ],
)
def test_backbones_give_a_pooled_feature_and_two_grids(name, size, shapes):
    spec, picture = EncoderSpec(name, "random", image_size=size, grid_size=3), Image.effect_noise((50, 30), 80)
    (levels,), (again,) = (Encoder(spec).encode([picture]) for _ in range(2))
    assert [tuple(vectors.shape) for vectors in levels.values()] == [*shapes, (size * size, 3)]
    torch.testing.assert_close(levels, again, atol=0, rtol=0)


@torch.no_grad()
def test_a_transformers_grids_are_its_patches_at_two_depths_after_the_final_norm():
    encoder, outputs = Encoder(EncoderSpec("test_vit", "random", image_size=48)), []
    model = encoder.backbone.model
    model.norm.weight.normal_()
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    (levels,) = encoder.encode([Image.effect_noise((50, 30), 80)])
    assert len(outputs) == 6
    for level, depth in (("fine", 4), ("grid", 6)):
        torch.testing.assert_close(levels[level], model.norm(outputs[depth - 1])[0, 1:].half())


def test_haf_trains_on_a_transformer_whose_weights_are_a_file_on_the_hub(tiny, tmp_path, monkeypatch):
    backbone, asked = timm.create_model("test_vit"), set()
    save_file(backbone.state_dict(), tmp_path / "mine.safetensors")

    def download(repo_id, filename, **_):
        asked.add((repo_id, filename))
        return str(tmp_path / filename)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    keys = {"encoder": "test_vit", "encoder_weights": "hf-hub:me/vit/mine.safetensors", "image_size": 32}
    captioner = Captioner.load(train("haf-xe", tiny | keys)[0].folder.path)
    assert asked == {("me/vit", "mine.safetensors")}
    assert torch.equal(captioner.encoder.backbone.model.cls_token, backbone.cls_token)
    attention = captioner.explain(Image.effect_noise((50, 30), 80)).attention
    assert {level: weights.shape[1] for level, weights in attention.items()} == {"fine": 4, "grid": 4}


@pytest.mark.parametrize("weights", ["hf-hub:me/vit", "hf-hub:me/vit/", "hf-hub:"])
def test_weights_on_the_hub_need_a_files_name(weights):
    with pytest.raises(UserError, match="hf-hub:OWNER/REPOSITORY/FILE"):
        EncoderSpec("test_vit").with_weights(weights)


def test_a_file_of_weights_is_known_by_its_contents(tiny, tmp_path):
    weights, picture = tmp_path / "weights.safetensors", Image.effect_noise((50, 30), 80)
    backbone = timm.create_model("test_resnet").eval()
    save_file(backbone.state_dict(), weights)
    keys = {"encoder": "test_resnet", "encoder_weights": str(weights), "image_size": 64}
    run = train("pretrain-xe", tiny | keys)[0].folder.path

    moved = weights.rename(tmp_path / "moved.safetensors")
    with pytest.raises(UserError, match="encoder_weights=FILE"):
        Captioner.load(run)
    encoder = Captioner.load(run, encoder_weights=str(moved)).encoder
    pixels = (encoder.pixels(picture).permute(2, 0, 1)[None] / 255 - encoder.mean) / encoder.std
    expected = backbone.forward_features(pixels).mean((2, 3))
    torch.testing.assert_close(next(encoder.encode([picture]))["pooled"], expected.half())

    save_file(timm.create_model("test_resnet").state_dict(), moved)
    with pytest.raises(UserError, match="not the file of encoder weights"):
        Captioner.load(run, encoder_weights=str(moved))
