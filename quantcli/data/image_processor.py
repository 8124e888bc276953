"""Preparing a picture with the model's own processor, but for what `data.image` sets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quantcli.config import data as config
from quantcli.data.image_recipe import Recipe, recipe_for
from quantcli.data.library import SavedProcessor, refusing, transformers
from quantcli.data.pictures import check_size, decode
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec

# The keys of `data.image` that replace one half of a processor, and the processor's own switches.
GEOMETRY, VALUES = {"resize", "crop", "letterbox"}, {"scale", "mean", "std"}
_GEOMETRY_STEPS = ("do_resize", "do_center_crop", "do_pad")
_VALUE_STEPS = ("do_rescale", "do_normalize", "include_top")
_REMEDY = (
    "Name one of its classes as `image_processor_type` there, or set `data.image` in the config: "
    "a `preset`, or both `resize` and `scale`."
)


class Processor:
    """`spec` is the input for the pixels, and `others` are any that the processor also fills."""

    def __init__(
        self,
        saved: SavedProcessor,
        given: config.Image,
        spec: InputSpec,
        others: Sequence[InputSpec],
    ) -> None:
        self._path, self._spec, self._others = saved.path, spec, others
        self._own = own = given.model_fields_set
        changes: dict[str, Any] = {}
        if own & GEOMETRY:
            changes |= dict.fromkeys(_GEOMETRY_STEPS, False)
        if own & VALUES:
            changes |= dict.fromkeys(_VALUE_STEPS, False)
        if "channel_order" in own:
            changes |= {"do_flip_channel_order": False, "do_convert_rgb": False}
        if "interpolation" in own:
            changes["resample"] = Image.Resampling[given.interpolation.upper()]
        library = transformers("vision", f"Preparing pictures as {saved.path} says")
        with refusing(f"transformers cannot run the image processor in {saved.path}", _REMEDY):
            self._processor = saved.load(library.AutoImageProcessor, changes, backend="pil")
            self._filter = getattr(self._processor, "resample", None)
            self._sizes = dict(getattr(self._processor, "size", None) or {})
        self._given = given

    @cached_property
    def _recipe(self) -> Recipe | None:
        """For the user's keys and the input's layout. Patches or tiles are fed as they come."""
        if self._spec.shape is not None and len(self._spec.shape) not in (3, 4) and not self._own:
            return None
        recipe = recipe_for(self._given, self._spec)
        if self._filter is None:
            return recipe
        return replace(recipe, interpolation=Image.Resampling(self._filter))

    @property
    def ragged(self) -> bool:
        """Whether a wide and a tall picture come out in different shapes."""
        if self._recipe and self._own & GEOMETRY:
            return self._recipe.ragged
        mode = "L" if self._recipe and self._recipe.order == "grey" else "RGB"
        wide, tall = (self._prepared(Image.new(mode, x), self._path) for x in ((96, 64), (64, 96)))
        return any(wide[name].shape != tall[name].shape for name in wide)

    def apply(self, path: Path) -> dict[str, Array]:
        return self._prepared(
            self._recipe.decoded(path) if self._recipe else decode(path, "RGB"), path
        )

    def _prepared(self, picture: Image.Image, path: Path) -> dict[str, Array]:
        recipe, pixels = self._recipe, np.atleast_3d(np.asarray(picture))
        if recipe and self._own & GEOMETRY:
            pixels = recipe.sized(picture, path)
        else:
            self._check_growth(picture, path)
        if recipe:
            pixels = recipe.in_order(pixels)
        if pixels.dtype != np.uint8:  # the library takes 8 bits
            pixels = np.rint(pixels).clip(0, 255).astype(np.uint8)
        with refusing(f"The image processor in {self._path} fails on {path}", _REMEDY):
            made = self._processor([pixels], input_data_format="channels_last")
            values = np.asarray(made[self._processor.model_input_names[0]][0])
            others = {spec.name: np.asarray(made[spec.name][0]) for spec in self._others}
        if recipe and values.ndim == 3:
            values = values.transpose(1, 2, 0)
            values = recipe.laid_out(recipe.normalised(values) if self._own & VALUES else values)
        return {self._spec.name: values, **others}

    def _check_growth(self, picture: Image.Image, path: Path) -> None:
        """Before the library takes the memory for it."""
        sizes = {key: size for key, size in self._sizes.items() if isinstance(size, int)}
        if shorter := sizes.get("shortest_edge"):
            longer = shorter * max(picture.size) // min(picture.size)
            check_size(path, shorter, min(longer, sizes.get("longest_edge", longer)))
        else:
            check_size(path, sizes.get("height", 1), sizes.get("width", 1))
