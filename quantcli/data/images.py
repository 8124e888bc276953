"""Pictures, decoded and prepared when they are asked for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantcli.config import data as config
from quantcli.data.image_processor import GEOMETRY, VALUES, Processor
from quantcli.data.image_recipe import Recipe, recipe_for
from quantcli.data.labels import labels_of_files
from quantcli.data.library import saved_processor
from quantcli.data.pictures import decode
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

# Pictures whose brightest pixel is under this, of 255, probably use only a part of their 16 bits.
_DARK = 17
_SET_A_SIZE = (
    "The model leaves the size of its pictures open, but may take only some sizes. "
    "Set `data.image.resize` to the [height, width] that it was trained on."
)


def read_images(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    prepare, ragged = _preparation(root, files, reading)

    def read(rows: Array) -> dict[str, Array]:
        prepared = [prepare(files[row]) for row in rows]
        if len({tuple(x.shape for x in feeds.values()) for feeds in prepared}) > 1:
            raise DataError(
                f"The pictures in {root} differ in size, so they cannot share a batch. "
                "Set `data.image.resize` to [height, width]."
            )
        return {name: np.stack([feeds[name] for feeds in prepared]) for name in prepared[0]}

    shapes = {name: x.shape for name, x in prepare(files[0]).items()}
    labels = labels_of_files(root, files, reading)
    piece = sample_list(str(root), list(map(str, files)), shapes, read, labels, ragged)
    return [replace(piece, remedy=_SET_A_SIZE) if ragged else piece]


def _preparation(
    root: Path, files: Sequence[Path], reading: Reading
) -> tuple[Callable[[Path], dict[str, Array]], bool]:
    """What makes a picture's feeds, and whether their shapes differ from picture to picture."""
    if processor := _processor(root, reading):
        return processor.apply, processor.ragged
    spec = reading.sole_input(root)
    recipe = _recipe(root, spec, reading)
    deep = (decode(file, "L") for file in files[:8])
    if recipe.scale in (1, 1 / 255) and all(
        picture.mode == "F" and np.asarray(picture).max() < _DARK for picture in deep
    ):
        reading.notes.append(
            f"The pictures in {root} are nearly black, as 12 bits stored in 16 are. "
            "If so, set `data.image.scale` to make up for it."
        )
    return lambda path: {spec.name: recipe.apply(path)}, recipe.ragged


def _processor(root: Path, reading: Reading) -> Processor | None:
    given = reading.settings.image
    saved = None if given.preset else saved_processor(reading.companions, "image_processor")
    if saved is None:
        return None
    required = [spec for spec in reading.inputs if not spec.optional]
    others = [spec for spec in required if spec.name != "pixel_values"]
    if len(others) == len(required):
        spec, others = reading.sole_input(root), []
    else:
        spec = next(spec for spec in required if spec not in others)
    own = given.model_fields_set
    if own & VALUES:
        _check_scale(root, given, spec)
    try:
        processor = Processor(saved, given, spec, others)
    except DataError:
        if not (own & GEOMETRY and own & VALUES):
            raise
        reading.remarks.append(
            f"Pictures are prepared by `data.image` alone, since {saved.path} cannot be run."
        )
        return None
    but = f", but for {', '.join(f'`{key}`' for key in sorted(own))}" if own else ""
    reading.remarks.append(f"Pictures are prepared by transformers as {saved.path} says{but}.")
    return processor


def _recipe(root: Path, spec: InputSpec, reading: Reading) -> Recipe:
    given = reading.settings.image
    is_free = spec.shape is None or sum(not isinstance(dim, int) for dim in spec.shape[-3:]) > 1
    sides = re.findall(r"\b[1-9]\d{0,3}\b", reading.companions.metadata.get("imgsz", ""))[:2]
    if is_free and sides and not (given.resize or given.crop or given.preset == "imagenet"):
        reading.remarks.append(f"The size {sides[0]} x {sides[-1]} is from the model's metadata.")
        given = given.model_copy(update={"resize": (int(sides[0]), int(sides[-1]))})
    recipe = recipe_for(given, spec)
    _check_scale(root, given, spec)
    return recipe


def _check_scale(root: Path, given: config.Image, spec: InputSpec) -> None:
    """A mean or std up to 1 is for pixels from 0 to 1. A larger one may be for either range."""
    statistics = [*(given.mean or ()), *(given.std or ())]
    is_implied = bool(given.preset or statistics) and all(value <= 1 for value in statistics)
    if spec.dtype.kind not in "iu" and given.scale is None and not is_implied:
        raise DataError(
            f"Nothing says how the model takes the pixels of {root}, and a wrong guess would ruin "
            "it. Set `data.image` in a config: a preset (`imagenet` or `yolo`), or `scale: 1` for "
            "0 to 255, or `scale: 1/255` for 0 to 1, with any `mean` and `std`."
        )
