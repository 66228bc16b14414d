"""Published CLIP and DINOv2 weights on a few Flickr8k images."""

import os
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F

from captionrl.encoders import Encoder, EncoderSpec
from captionrl.images.loading import load_image
from captionrl.metrics.clip import Clip, ClipSpec
from datamodules.sources.dataset import load_dataset

pytestmark = pytest.mark.real_data

CLIP_FILE = "hf-hub:timm/vit_base_patch32_clip_224.openai/open_clip_model.safetensors"
CLIP = EncoderSpec("vit_base_patch32_clip_quickgelu_224.openai", CLIP_FILE)
DINO = EncoderSpec("vit_small_patch14_dinov2.lvd142m", image_size=224)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = Path(os.environ["CAPTIONRL_DATA"]) / "flickr8k"
    validation = [
        image for image in load_dataset(str(folder), tmp_path_factory.mktemp("cache")).images if image.split == "val"
    ]
    return validation[::125]


def test_clip_matches_captions_to_their_images_and_is_the_clip_of_the_encoder(images):
    clip, paths = Clip(ClipSpec.named()), [image.path for image in images]
    captions = [image.captions[0] for image in images]
    texts, pictures = clip.embed_captions(captions), clip.embed_images(paths)
    assert (texts @ pictures.T).argmax(1).tolist() == list(range(len(images)))
    padded = open_clip.tokenize([f"A photo depicts {caption}" for caption in captions])
    torch.testing.assert_close(texts, clip.model.encode_text(padded, normalize=True))
    pooled = torch.cat([levels["pooled"] for levels in Encoder(CLIP).encode(paths)]).float()
    torch.testing.assert_close(F.normalize(pooled @ clip.model.visual.proj), pictures, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("spec", "shape"), [(CLIP, (49, 768)), (DINO, (256, 384))], ids=["clip", "dinov2"])
def test_a_transformers_features_know_a_mirrored_image(images, spec, shape):
    pictures = [load_image(image.path) for image in images]
    encoded = list(Encoder(spec).encode(pictures + [picture.transpose(0) for picture in pictures]))
    for level in ("pooled", "grid", "fine"):
        vectors = torch.stack([levels[level] for levels in encoded]).float()
        assert vectors.shape[1:] == ((1, shape[1]) if level == "pooled" else shape)
        assert vectors.norm(dim=2).max() < 3 * vectors.norm(dim=2).median()
        plain, mirrored = F.normalize(vectors.mean(1)).chunk(2)
        assert (plain @ mirrored.T).argmax(1).tolist() == list(range(len(images)))
