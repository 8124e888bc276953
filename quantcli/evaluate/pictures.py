"""Small pictures of inputs and masks, as data URLs for the report."""

import base64
import io

import numpy as np
from PIL import Image

from quantcli.numerics.arrays import Array

_SIDE = 256
# Okabe and Ito's colours, which are told apart with any colour vision, with some transparency.
_COLOURS = np.array(
    [
        (0, 158, 115, 130),
        (86, 180, 233, 130),
        (240, 228, 66, 130),
        (204, 121, 167, 130),
        (0, 114, 178, 130),
    ],
    np.uint8,
)
_CHANGED = (255, 40, 40, 255)


def picture_url(pixels: Array) -> str:
    """[height, width, channels] in any units: its range is stretched to undo the preprocessing."""
    x = np.nan_to_num(pixels.astype(np.float32))
    levels = (x - x.min()) * (255 / (float(x.max() - x.min()) or 1))
    picture = Image.fromarray(np.broadcast_to(levels, (*x.shape[:2], 3)).astype(np.uint8))
    picture.thumbnail((_SIDE, _SIDE))
    return _url(picture, "jpeg")


def mask_url(classes: Array, changed: Array | None = None) -> str:
    """Class 0 is transparent, and the pixels that `changed` are red."""
    pixels = _COLOURS[(classes - 1) % len(_COLOURS)] * (classes > 0)[..., None]
    if changed is not None:
        pixels[changed] = _CHANGED
    picture = Image.fromarray(pixels)
    picture.thumbnail((2 * _SIDE, 2 * _SIDE), Image.Resampling.NEAREST)
    return _url(picture, "png")


def _url(picture: Image.Image, kind: str) -> str:
    content = io.BytesIO()
    picture.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
