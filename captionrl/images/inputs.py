"""Converts an image given as bytes, an open file, an array or a tensor into a path or a PIL image."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from captionrl.errors import UserError
from captionrl.images.loading import FORMATS, MAX_IMAGE_BYTES

type Source = str | os.PathLike[str] | Image.Image | bytes | bytearray | memoryview | IO[bytes] | np.ndarray | Tensor

CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
MIN_GREY_SIDE = 16  # in a batch (N, H, W); a shorter last axis is more likely a wrong number of channels
ROUNDING = 0.5 / 255  # floats may lie this far outside [0, 1]


def is_batch(images: object) -> bool:
    """An array with three axes is one image if its first or last can be channels, and else several grey ones."""
    if isinstance(images, np.ndarray | Tensor):
        shape = images.shape
        return len(shape) == 4 or (len(shape) == 3 and shape[0] not in CHANNELS and min(shape[1:]) >= MIN_GREY_SIDE)
    single = isinstance(images, str | bytes | bytearray | memoryview | dict) or hasattr(images, "read")
    return isinstance(images, Iterable) and not single


def as_image(source: object) -> Path | Image.Image:
    """A path or a picture, for `load_image`."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str | os.PathLike):
        return Path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source))
    if isinstance(source, np.ndarray | Tensor):
        return _from_array(_as_numpy(source))
    if hasattr(source, "read"):
        return _from_bytes(_contents(source))
    raise UserError(
        f"Cannot read an image from a value of type {type(source).__name__}. "
        "Give a path, a PIL image, encoded bytes, a binary file, a NumPy array or a tensor."
    )


def _contents(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise UserError("The image file is open as text. Open it with mode 'rb'.")
    try:
        if isinstance(file, io.IOBase) and file.seekable():  # as Pillow does; a buffer just saved to is at its end
            file.seek(0)
        return bytes(file.read(MAX_IMAGE_BYTES + 1))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read the image file: {error}.") from error


def _from_bytes(data: bytes) -> Image.Image:
    """Only the header is read here. `load_image` decodes the pixels, and reports damage in them."""
    if len(data) > MAX_IMAGE_BYTES:
        raise UserError(f"The image's bytes are over the limit of {MAX_IMAGE_BYTES // 10**9} GB.")
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError as error:
        raise UserError(f"These {len(data):,} bytes are not an image in any of {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image's bytes: {error}.") from error


def _as_numpy(source: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    try:
        return (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise UserError(f"Cannot read the tensor's pixels: {error}") from error


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = _eight_bit(_channels_last(array))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _channels_last(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim == 3:
        first, last = shape[0] in CHANNELS, shape[2] in CHANNELS
        if first and last:
            raise UserError(f"Cannot tell whether shape {shape} has its channels first or last. Give a PIL image.")
        if first or last:
            return array.transpose(1, 2, 0) if first else array
    raise UserError(
        f"An array of shape {shape} is not one image. An image is (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4 "
        "channels. `caption` also takes a batch of them, with four axes."
    )


def _eight_bit(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f":
        raise UserError(
            f"Pixels of type {array.dtype} have no standard value range. Give uint8, or floats from 0 to 1."
        )
    if not np.isfinite(array).all():
        raise UserError("The image's pixels hold NaN or infinity.")
    low, high = float(array.min()), float(array.max())
    if low < -ROUNDING or high > 1 + ROUNDING:
        advice = "Leave out any normalisation: the model does its own" if low < -ROUNDING else "Divide them by 255"
        raise UserError(f"Float pixels must be from 0 to 1, and these are from {low:.3g} to {high:.3g}. {advice}.")
    return np.rint(array.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
