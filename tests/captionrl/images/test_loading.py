import re

import numpy as np
import pytest
from PIL import Image

from captionrl.errors import UserError
from captionrl.images import loading as images
from captionrl.images.loading import find_images, load_image

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        *[(name, plain("RGB", RED), {}, RED) for name in ("a.JPG", "a.png", "a.webp", "a.bmp", "a.tif", "a.gif")],
        ("a.avif", plain("RGB", RED), {}, RED),
        ("clear.avif", plain("RGBA", (0, 0, 0, 0)), {}, WHITE),
        ("grey.jpg", plain("L", 128), {}, GREY),
        ("bits.png", plain("1", 1), {}, WHITE),
        ("palette.png", plain("RGB", RED).convert("P"), {}, RED),
        ("cmyk.jpg", plain("CMYK", (0, 255, 255, 0)), {}, RED),
        ("lab.tif", plain("LAB", (255, 128, 128)), {}, WHITE),
        ("deep.png", plain("I;16", 32768), {}, GREY),
        ("dark.png", plain("I;16", 200), {}, (1, 1, 1)),
        ("big-endian.tif", Image.frombytes("I;16B", (8, 8), b"\x80\x00" * 64), {}, GREY),
        ("integers.tif", plain("I", 32768), {}, GREY),
        ("floats.tif", plain("F", 0.5), {}, GREY),
        ("clear.png", plain("RGBA", (0, 0, 0, 0)), {}, WHITE),
        ("half.png", plain("LA", (0, 127)), {}, GREY),
        ("clear.gif", plain("P", 0), {"transparency": 0}, WHITE),
        ("animated.gif", plain("RGB", RED), {"save_all": True, "append_images": [plain("RGB", GREY)]}, RED),
    ],
)
def test_colours(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    loaded = load_image(tmp_path / name)
    assert loaded.mode == "RGB"
    assert loaded.getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"])
def test_orientation_is_applied_once(tmp_path, name):
    image = Image.new("RGB", (64, 32), WHITE)
    image.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / name, exif=exif)
    for loaded in (load_image(tmp_path / name), load_image(load_image(tmp_path / name))):
        assert loaded.size == (32, 64)
        assert loaded.getpixel((16, 8)) == pytest.approx(RED, abs=5)


def test_an_ordinary_photo_keeps_its_pixels(tmp_path):
    noise().save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as opened:
        assert load_image(tmp_path / "a.jpg").tobytes() == load_image(opened).tobytes() == opened.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "gif", "avif"])
def test_half_a_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    noise().save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}: "):
        load_image(path)


def test_an_avif_with_damaged_pixels(tmp_path):
    noise().save(tmp_path / "a.avif")
    header, mark, pixels = (tmp_path / "a.avif").read_bytes().partition(b"mdat")
    (tmp_path / "a.avif").write_bytes(header + mark + bytes(len(pixels)))
    with pytest.raises(UserError, match="damaged"):
        load_image(tmp_path / "a.avif")


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"<html>", "not a JPEG"), (None, "No such file")])
def test_files_that_are_no_images(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "cause"), [(14_000, "damaged"), (16_000, "megapixels"), (60_000, "megapixels")])
def test_pixel_limit_is_judged_from_the_header(tmp_path, side, cause):
    plain("1", 1).save(tmp_path / "a.bmp")
    content = bytearray((tmp_path / "a.bmp").read_bytes())
    content[18:26] = side.to_bytes(4, "little") * 2
    (tmp_path / "a.bmp").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load_image(tmp_path / "a.bmp")


def test_file_size_limit(tmp_path, monkeypatch):
    noise().save(tmp_path / "a.png")
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        load_image(tmp_path / "a.png")


def test_find_images(tmp_path):
    for name in ("b.JPEG", "a/z.png", "notes.txt", "._b.jpg", ".git/c.jpg", "__MACOSX/d.jpg", "no_suffix"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = find_images([tmp_path / "no_suffix", tmp_path, tmp_path / "b.JPEG"])
    assert found == [tmp_path / name for name in ("no_suffix", "a/z.png", "b.JPEG")]


def test_find_images_refuses_what_holds_none(tmp_path):
    with pytest.raises(UserError, match="holds no JPEG"):
        find_images([tmp_path])
    with pytest.raises(UserError, match="no such file or folder"):
        find_images([tmp_path / "missing.jpg"])
