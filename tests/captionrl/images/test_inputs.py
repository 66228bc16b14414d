"""An image gives the same features and caption, whatever Python code holds it in."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from captionrl import Captioner
from captionrl.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
CHW = torch.from_numpy(PIXELS).permute(2, 0, 1)
GREY = PIXELS[..., 0]


def encoded(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer


FORMS = {
    "bytes": (PIXELS, lambda: encoded(PIXELS).getvalue()),
    "memoryview": (PIXELS, lambda: memoryview(encoded(PIXELS).getvalue())),
    "file": (PIXELS, lambda: encoded(PIXELS)),
    "HWC": (PIXELS, lambda: PIXELS),
    "HWC floats": (PIXELS, lambda: PIXELS / 255),
    "RGBA": (PIXELS, lambda: np.dstack([PIXELS, np.full_like(GREY, 255)])),
    "CHW": (PIXELS, lambda: CHW),
    "CHW with a gradient": (PIXELS, lambda: (CHW / 255).requires_grad_()),
    "CHW bf16": (PIXELS, lambda: (CHW / 255).bfloat16()),
    "HW": (GREY, lambda: GREY),
    "1HW": (GREY, lambda: CHW[:1]),
}


@pytest.fixture(scope="module")
def captioner():
    return Captioner.load(Path(__file__).parents[2] / "stored/v1/run", "cpu")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_as_the_file_is(captioner, tmp_path, form):
    (pixels, make), path = FORMS[form], tmp_path / "image.png"
    Image.fromarray(pixels).save(path)
    torch.testing.assert_close(*captioner._encode([make(), path]), rtol=0, atol=0)
    caption = captioner.caption(path)
    assert captioner.caption(make()) == captioner.explain(make()).caption == caption
    assert captioner.candidates(make()) == list(captioner.caption_each([make()])) == [caption]


def test_a_batch_gives_a_list(captioner):
    expected = [captioner.caption(PIXELS), captioner.caption(255 - PIXELS)]
    assert captioner.caption(np.stack([PIXELS, 255 - PIXELS])) == expected
    assert captioner.caption(torch.stack([CHW, 255 - CHW]) / 255) == expected
    assert captioner.caption(image for image in (CHW, 255 - PIXELS)) == expected
    assert captioner.caption(CHW[None]) == expected[:1]
    assert captioner.caption(np.stack([GREY] * 5)) == [captioner.caption(GREY)] * 5


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        ((CHW / 255 - 0.5) / 0.25, "Leave out any normalisation"),
        (CHW.float(), "Divide them by 255"),
        (CHW.long(), "type int64"),
        (np.full((8, 8), np.nan), "NaN"),
        (np.zeros((3, 20, 3), np.uint8), "channels first or last"),
        (np.zeros((20, 30, 2), np.uint8), r"shape \(20, 30, 2\) is not one image"),
        (np.zeros((0, 30), np.uint8), "is not one image"),
        (torch.zeros(2048), "is not one image"),
        (b"dog.jpg", "7 bytes are not an image"),
        (encoded(PIXELS).getvalue()[:900], "damaged"),
        (io.StringIO("text"), "mode 'rb'"),
        (None, "type NoneType"),
        ({"pixel_values": CHW}, "type dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_input_is_explained(captioner, image, reason):
    for use in (captioner.caption, captioner.candidates, captioner.explain):
        with pytest.raises(UserError, match=reason):
            use(image)
    assert list(map(type, captioner.caption_each([PIXELS, image, PIXELS]))) == [str, UserError, str]
