"""Image files as upright RGB pictures."""

from pathlib import Path

from PIL import Image, ImageOps

from captionrl.errors import UserError


def load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise UserError(f"{path}: {error}") from error
