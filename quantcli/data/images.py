"""Pictures, decoded and preprocessed when they are asked for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantcli.config import data as config
from quantcli.data.image_settings import image_settings
from quantcli.data.labels import labels_of_files
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

MAX_PIXELS = 150_000_000

_DECODERS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_WHITE_IN_16_BITS = 65535.0
# Pictures whose brightest pixel is under this, of 255, probably use only a part of their 16 bits.
_DARK = 17
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GREY = 114
_SET_A_SIZE = (
    "The model leaves the size of its pictures open, but may take only some sizes. "
    "Set `data.image.resize` to the [height, width] that it was trained on."
)
_IMAGENET_CROP, _IMAGENET_MARGIN = 224, 256 / 224

Sides = tuple[int | None, int | None]
"""Height and width; None follows from the picture."""


def read_images(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    spec = reading.sole_input(root)
    free = spec.shape is None or sum(not isinstance(dim, int) for dim in spec.shape[-3:]) > 1
    settings = image_settings(reading, free)
    recipe = _recipe(settings, spec)
    if spec.dtype.kind not in "iu" and not _states_scale(settings):
        raise DataError(
            f"Nothing says how the model takes the pixels of {root}, and a wrong guess would ruin "
            "it. Set `data.image` in a config: a preset (`imagenet` or `yolo`), or `scale: 1` for "
            "0 to 255, or `scale: 1/255` for 0 to 1, with any `mean` and `std`."
        )
    if recipe.scale in (1, 1 / 255) and all(
        picture.mode == "F" and np.asarray(picture).max() < _DARK
        for picture in (_decode(x, "L") for x in files[:8])
    ):
        reading.notes.append(
            f"The pictures in {root} are nearly black, as 12 bits stored in 16 are. "
            "If so, set `data.image.scale` to make up for it."
        )

    def read(rows: Array) -> dict[str, Array]:
        arrays = [recipe.apply(files[row]) for row in rows]
        if len({array.shape for array in arrays}) > 1:
            raise DataError(
                f"The pictures in {root} differ in size, so they cannot share a batch. "
                "Set `data.image.resize` to [height, width]."
            )
        return {spec.name: np.stack(arrays)}

    shapes = {spec.name: recipe.apply(files[0]).shape}
    labels = labels_of_files(root, files, reading)
    piece = sample_list(str(root), list(map(str, files)), shapes, read, labels, recipe.ragged)
    return [replace(piece, remedy=_SET_A_SIZE) if recipe.ragged else piece]


def _states_scale(settings: config.Image) -> bool:
    """A mean or std up to 1 is for pixels from 0 to 1. A larger one may be for either range."""
    statistics = [*(settings.mean or ()), *(settings.std or ())]
    is_implied = bool(settings.preset or statistics) and all(value <= 1 for value in statistics)
    return settings.scale is not None or is_implied


@dataclass(frozen=True)
class _Recipe:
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
        picture = _decode(path, "L" if self.order == "grey" else "RGB")
        height, width = self._resized(picture.height, picture.width)
        _check_size(path, height, width)
        if self.letterbox:
            grey = (_GREY,) * 3 if picture.mode == "RGB" else _GREY
            fit = min(height / picture.height, width / picture.width)
            inner = picture.resize(
                [max(round(fit * x), 1) for x in picture.size], self.interpolation
            )
            picture = Image.new(picture.mode, (width, height), grey)
            picture.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        pixels = np.atleast_3d(np.asarray(picture.resize((width, height), self.interpolation)))
        if pixels.shape[2] == 1 and self.order != "grey":
            pixels = pixels.repeat(3, 2)
        if self.crop:
            if height < self.crop[0] or width < self.crop[1]:
                raise DataError(
                    f"{path} is {height} x {width} pixels, smaller than the crop of "
                    f"{self.crop[0]} x {self.crop[1]}. Set a larger `data.image.resize`."
                )
            top, left = round((height - self.crop[0]) / 2), round((width - self.crop[1]) / 2)
            pixels = pixels[top : top + self.crop[0], left : left + self.crop[1]]
        ordered = pixels[..., ::-1] if self.order == "bgr" else pixels
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        values = (ordered / np.float32(1 / self.scale) - mean) / std
        values = np.rint(values) if self.whole and picture.mode == "F" else values
        return np.ascontiguousarray(values.transpose(2, 0, 1) if self.channels_first else values)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        sides = self.resize
        if isinstance(sides, int):
            sides = (sides, None) if height <= width else (None, sides)
        new_height, new_width = sides
        if new_height is None:
            new_height = height if new_width is None else max(1, height * new_width // width)
        return new_height, new_width or max(1, width * new_height // height)


def _recipe(given: config.Image, spec: InputSpec) -> _Recipe:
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
    return _Recipe(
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


def _decode(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_DECODERS) as file:
            _check_size(path, file.height, file.width)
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


def _check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> DataError:
    return DataError(
        f"{path} has, or would be resized to, over {MAX_PIXELS:,} pixels. Remove or shrink it."
    )
