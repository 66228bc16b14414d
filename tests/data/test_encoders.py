import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from captionrl import Captioner
from captionrl.encoders import Encoder, EncoderSpec
from captionrl.errors import UserError
from experiments.runner import train


@pytest.mark.parametrize(
    ("name", "size", "shapes"),
    [
        ("resnet10t", 64, [(1, 512), (4, 512), (9, 256)]),  # the finer grid is 4 × 4 before it is averaged down
        ("test_vit", 32, [(1, 64), (4, 64), (4, 64)]),  # built for 160 pixels
        ("dla46x_c", 64, [(1, 256), (4, 256), (9, 128)]),  # gives its stages only as a feature extractor
    ],
)
def test_backbones_give_a_pooled_feature_and_two_grids(name, size, shapes):
    spec, picture = EncoderSpec(name, "random", image_size=size, grid_size=3), Image.effect_noise((50, 30), 80)
    (levels,), (again,) = (Encoder(spec).encode([picture]) for _ in range(2))
    assert [tuple(vectors.shape) for vectors in levels.values()] == shapes
    torch.testing.assert_close(levels, again, atol=0, rtol=0)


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
