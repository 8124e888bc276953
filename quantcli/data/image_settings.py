"""The `data.image` keys that a model's own files imply. The user's keys win."""

import re
from typing import Any

from pydantic import ValidationError

from quantcli.config.data import Image
from quantcli.data.companions import PREPROCESSOR, read_settings
from quantcli.data.piece import Reading
from quantcli.system.errors import DataError

_GEOMETRY, _VALUES = {"resize", "crop", "letterbox"}, {"scale", "mean", "std"}
_FILTERS = {0: "nearest", 2: "bilinear"}  # by Pillow's numbers
# From this size on, processors with `crop_pct` squash the picture and do not crop it.
_UNCROPPED_FROM = 384


def image_settings(reading: Reading, has_free_size: bool) -> Image:
    given, found = reading.settings.image, dict[str, Any]()
    own, path = given.model_dump(exclude_unset=True), reading.companions.find(PREPROCESSOR)
    try:
        if path and not given.preset:
            found = _from_preprocessor(read_settings(path))
            for keys in (_GEOMETRY, _VALUES):
                found = {k: x for k, x in found.items() if k not in keys or keys.isdisjoint(own)}
        settings = Image.model_validate(found | own)
    except (ValidationError, TypeError, ValueError, KeyError, ZeroDivisionError) as error:
        raise DataError(
            f"{path} does not say how to prepare pictures in a form that quantcli knows. "
            "Set `data.image` in the config, with a `preset`."
        ) from error
    if found.keys() & (_GEOMETRY | _VALUES):
        reading.remarks.append(f"Pictures are prepared as {path} says.")
    sides = re.findall(r"\b[1-9]\d{0,3}\b", reading.companions.metadata.get("imgsz", ""))[:2]
    if (
        has_free_size
        and sides
        and not (settings.resize or settings.crop or given.preset == "imagenet")
    ):
        reading.remarks.append(f"The size {sides[0]} x {sides[-1]} is from the model's metadata.")
        return settings.model_copy(update={"resize": (int(sides[0]), int(sides[-1]))})
    return settings


def _from_preprocessor(saved: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face's image processors."""
    if not saved.keys() & {"size", "image_mean", "rescale_factor", "do_resize"}:
        return {}
    rescales = saved.get("do_rescale", True)
    found: dict[str, Any] = {"scale": saved.get("rescale_factor", 1 / 255) if rescales else 1.0}
    if saved.get("do_normalize", True) and "image_mean" in saved:
        found |= {"mean": saved["image_mean"], "std": saved["image_std"]}
    if saved.get("do_flip_channel_order"):
        found["channel_order"] = "bgr"
    found["interpolation"] = _FILTERS.get(saved.get("resample", 2), "bicubic")
    if saved.get("do_center_crop", "crop_size" in saved) and "crop_size" in saved:
        found["crop"] = _sides(saved["crop_size"])
    if not saved.get("do_resize", True) or "size" not in saved:
        return found
    sides = _sides(size := saved["size"])
    if "crop_pct" in saved and len(sides) == 1 and sides[0] < _UNCROPPED_FROM:
        return found | {"resize": [int(sides[0] / saved["crop_pct"])], "crop": sides}
    # A bare number is the shorter side only where a crop, or a limit on the longer one, follows.
    bare = isinstance(size, int) and "crop" not in found and "max_size" not in saved
    return found | {"resize": (sides * 2)[:2] if bare or "crop_pct" in saved else sides}


def _sides(size: Any) -> list[int]:
    if isinstance(size, dict):
        return [size["height"], size["width"]] if "height" in size else [size["shortest_edge"]]
    return size if isinstance(size, list) else [size]
