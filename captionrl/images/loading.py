"""Finding image files, and loading them as upright RGB pictures."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from captionrl.errors import UserError

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 10**9
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
# HEIC cannot be loaded. It is listed anyway, so that such a photo gets an error message instead of being skipped
# silently.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif", ".avif")

_READABLE = "JPEG, PNG, WebP, AVIF, BMP, TIFF or GIF"
_TOO_MANY_PIXELS = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
# Pillow's AVIF decoder raises RuntimeError.
_DECODER_ERRORS = (RuntimeError, OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, struct.error)

# Pillow's own limit refuses the photos of a 200-megapixel phone, and has no per-call setting.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def load_image(source: Path | Image.Image) -> Image.Image:
    """An upright RGB copy, with transparency on white. An animation gives its first frame."""
    label = (getattr(source, "filename", "") or "image") if isinstance(source, Image.Image) else source
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        _check_file(Path(source))
        with Image.open(source, formats=FORMATS) as image:
            return _upright_rgb(image)
    except (UserError, Image.DecompressionBombError, *_DECODER_ERRORS) as error:
        raise UserError(f"{label}: {_cause(error)}.") from error


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images below the given folders in sorted order, without duplicates."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            images = [Path(folder, name) for folder, names in walk(path) for name in names if is_image_name(name)]
            if not images:
                raise UserError(f"{path}: this folder holds no {_READABLE} image.")
            found += sorted(images)
        elif path.exists():
            found.append(path)
        else:
            raise UserError(f"{path}: no such file or folder.")
    return list(dict.fromkeys(found))


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk(
    root: Path, max_depth: int | None = None, skip: Callable[[str, list[str]], bool] | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its sorted file names, except hidden ones. Follows links, but visits no folder twice.

    `skip` gets each subfolder with its file names, and says whether to leave it out with all that is below it.
    """
    seen = set()
    top = os.fspath(root)
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (skip and folder != top and skip(folder, names)):
            subfolders.clear()
            continue
        seen.add(real)
        deepest = max_depth is not None and len(Path(folder).relative_to(top).parts) >= max_depth
        subfolders[:] = [] if deepest else sorted(name for name in subfolders if name[0] != "." and name != "__MACOSX")
        yield folder, sorted(name for name in names if name[0] != ".")


def _check_file(path: Path) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise UserError("it is not a file")
    if size == 0:
        raise UserError("the file is empty")
    if size > MAX_IMAGE_BYTES:
        raise UserError(f"the file is over the limit of {MAX_IMAGE_BYTES // 10**9} GB")


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_MANY_PIXELS
    if isinstance(error, UnidentifiedImageError):
        return f"not a {_READABLE} image"
    return getattr(error, "strerror", None) or f"the image is damaged ({error})"


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise UserError(_TOO_MANY_PIXELS)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit_grey(image)
    if image.has_transparency_data:
        colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours)
    return image if image.mode == "RGB" else image.convert("RGB")  # exif_transpose has already copied it


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    """Scales a 16- or 32-bit grey image to 8 bits. Pillow's own conversion would clip it at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # 32-bit modes have no fixed value for white, so take the smallest usual range that holds every value.
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    brightest = float(values.max())
    white = next((top for top in ranges if brightest <= top), brightest)
    grey = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
