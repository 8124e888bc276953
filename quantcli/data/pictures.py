"""Decoding a picture's file."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantcli.system.errors import DataError

MAX_PIXELS = 150_000_000

_DECODERS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_WHITE_IN_16_BITS = 65535.0


def decode(path: Path, mode: str) -> Image.Image:
    """Upright, and in `mode` unless it has more than 8 bits."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_DECODERS) as file:
            check_size(path, file.height, file.width)
            picture = ImageOps.exif_transpose(file)
            return _deep(path, picture) if picture.mode[0] in "IF" else picture.convert(mode)
    except (DataError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except Exception as error:  # each decoder has errors of its own
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"{path} is not a readable picture ({reason}). Remove it.") from error


def _deep(path: Path, picture: Image.Image) -> Image.Image:
    """A grey picture of 16 bits or of floats, as floats from 0 to 255. `convert` would clip it."""
    values = np.asarray(picture, np.float32)
    low, high = float(values.min()), float(values.max())
    white = _WHITE_IN_16_BITS if picture.mode != "F" else 1.0 if high <= 1 else 255.0
    if not 0 <= low <= high <= white or (picture.mode == "I" and 0 < high <= 255):
        raise DataError(
            f"{path} holds values from {low:g} to {high:g}, so it is not clear which is white. "
            "Save it in 8 or 16 bits or as floats from 0 to 1, or give arrays in .npz files."
        )
    return Image.fromarray(values * np.float32(255 / white))


def check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> DataError:
    return DataError(
        f"{path} has, or would be resized to, over {MAX_PIXELS:,} pixels. Remove or shrink it."
    )
