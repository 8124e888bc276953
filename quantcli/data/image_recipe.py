"""Preparing a picture as the keys of `data.image` say."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from quantcli.config import data as config
from quantcli.data.pictures import check_size, decode
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_IMAGENET_CROP, _IMAGENET_MARGIN = 224, 256 / 224
_GREY = 114

Sides = tuple[int | None, int | None]
"""Height and width; None follows from the picture."""


@dataclass(frozen=True)
class Recipe:
    """Pixels pass from step to step as [height, width, channels]."""

    resize: Sides | int
    """A single number is the shorter side."""
    crop: tuple[int, int] | None
    interpolation: Image.Resampling
    order: str
    channels_first: bool
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    whole: bool
    letterbox: bool

    @property
    def ragged(self) -> bool:
        return self.crop is None and (isinstance(self.resize, int) or None in self.resize)

    def apply(self, path: Path) -> Array:
        picture = self.decoded(path)
        values = self.normalised(self.in_order(self.sized(picture, path)))
        return self.laid_out(np.rint(values) if self.whole and picture.mode == "F" else values)

    def decoded(self, path: Path) -> Image.Image:
        return decode(path, "L" if self.order == "grey" else "RGB")

    def sized(self, picture: Image.Image, path: Path) -> Array:
        height, width = self._resized(picture.height, picture.width)
        check_size(path, height, width)
        if self.letterbox:
            grey = (_GREY,) * 3 if picture.mode == "RGB" else _GREY
            fit = min(height / picture.height, width / picture.width)
            inner = picture.resize(
                [max(round(fit * x), 1) for x in picture.size], self.interpolation
            )
            picture = Image.new(picture.mode, (width, height), grey)
            picture.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        pixels = np.atleast_3d(np.asarray(picture.resize((width, height), self.interpolation)))
        if not self.crop:
            return pixels
        if height < self.crop[0] or width < self.crop[1]:
            raise DataError(
                f"{path} is {height} x {width} pixels, smaller than the crop of "
                f"{self.crop[0]} x {self.crop[1]}. Set a larger `data.image.resize`."
            )
        top, left = round((height - self.crop[0]) / 2), round((width - self.crop[1]) / 2)
        return pixels[top : top + self.crop[0], left : left + self.crop[1]]

    def in_order(self, pixels: Array) -> Array:
        """With the model's channels."""
        if pixels.shape[2] == 1 and self.order != "grey":
            return pixels.repeat(3, 2)
        return pixels[..., ::-1] if self.order == "bgr" else pixels

    def normalised(self, pixels: Array) -> Array:
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return np.asarray((pixels / np.float32(1 / self.scale) - mean) / std)

    def laid_out(self, values: Array) -> Array:
        return np.ascontiguousarray(values.transpose(2, 0, 1) if self.channels_first else values)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        sides = self.resize
        if isinstance(sides, int):
            sides = (sides, None) if height <= width else (None, sides)
        new_height, new_width = sides
        if new_height is None:
            new_height = height if new_width is None else max(1, height * new_width // width)
        return new_height, new_width or max(1, width * new_height // height)


def recipe_for(given: config.Image, spec: InputSpec) -> Recipe:
    if spec.shape is not None and len(spec.shape) not in (3, 4):
        raise DataError(
            f"Input {spec.name!r} has {len(spec.shape)} axes, so it cannot take pictures. "
            "Give arrays in .npz files."
        )
    dims = [dim if isinstance(dim, int) else None for dim in (spec.shape or [None] * 3)[-3:]]
    channels_last = dims[2] in (1, 3) and dims[0] not in (1, 3)
    first = given.layout == "nchw" if given.layout else not channels_last
    channels, height, width = dims if first else (dims[2], dims[0], dims[1])
    order = given.channel_order or ("grey" if channels == 1 else "rgb")
    imagenet = given.preset == "imagenet"
    mean = given.mean or (_IMAGENET_MEAN if imagenet else (0.0,))
    std = given.std or (_IMAGENET_STD if imagenet else (1.0,))
    if imagenet and order == "bgr":
        mean, std = given.mean or mean[::-1], given.std or std[::-1]
    if not {len(mean), len(std)} <= {1, 1 if order == "grey" else 3}:
        raise DataError(
            f"`data.image` has {max(len(mean), len(std))} means or stds, which does not suit "
            f"{order} pictures for input {spec.name!r}. Give one, or one for each channel."
        )
    resize, crop = _geometry(given, (height, width))
    scale = given.scale or (1.0 if spec.dtype.kind in "iu" else 1 / 255)
    interpolation = Image.Resampling[given.interpolation.upper()]
    return Recipe(
        resize,
        crop,
        interpolation,
        order,
        first,
        scale,
        mean,
        std,
        spec.dtype.kind in "iu",
        given.pads,
    )


def _geometry(given: config.Image, model: Sides) -> tuple[Sides | int, tuple[int, int] | None]:
    fixed = (model[0], model[1]) if model[0] and model[1] else None
    crop = (given.crop[0], given.crop[-1]) if given.crop else None
    if given.pads:
        if not (size := given.resize or fixed):
            raise DataError(
                "A letterbox needs a size, and the model leaves its own open. "
                "Set `data.image.resize`, such as to 640."
            )
        return (size[0], size[-1]), None
    imagenet = given.preset == "imagenet"
    if given.resize and len(given.resize) == 2 and not imagenet:
        return (given.resize[0], given.resize[1]), crop
    if imagenet:
        crop = crop or fixed or (_IMAGENET_CROP, _IMAGENET_CROP)
        sides = given.resize or (round(max(crop) * _IMAGENET_MARGIN),)
        return sides[0] if len(sides) == 1 else (sides[0], sides[1]), crop
    if given.resize:
        return given.resize[0], crop or fixed
    return (None, None) if crop else model, crop
