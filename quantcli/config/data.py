"""The `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from quantcli.config.base import Section

Size = Annotated[
    tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(min_length=1, max_length=2)
]
PerChannel = Annotated[tuple[float, ...], Field(min_length=1, max_length=4)]
Positive = Annotated[float, Field(gt=0)]


def _from_fraction(given: Any) -> Any:
    if isinstance(given, str) and (found := re.fullmatch(_FRACTION, given)):
        return float(found[1]) / float(found[2])
    return given


_FRACTION = r"^(\d+) ?/ ?([1-9]\d*(?:\.\d+)?)$"
_Written = Positive | Annotated[str, Field(pattern=_FRACTION)]
Scale = Annotated[Positive, BeforeValidator(_from_fraction, json_schema_input_type=_Written)]


class Image(Section):
    """How a picture becomes an input: resize, crop, then (pixel * scale - mean) / std."""

    preset: Literal["imagenet", "yolo"] | None = None
    """`imagenet`: shorter side to 256, centre crop of 224, ImageNet's mean and std.
    `yolo`: letterboxing, and pixels from 0 to 1."""
    letterbox: bool | None = None
    """Resize to fit inside the size, keeping the picture's shape, and pad the rest with grey."""
    resize: Size | None = None
    """The shorter side, or [height, width]. By default the model's size, if it has one."""
    crop: Size | None = None
    """A centre crop: one side of a square, or [height, width]."""
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    """The filter that resizes."""
    scale: Scale | None = None
    """The factor on pixels of 0 to 255, such as 1 or 1/255. A preset implies 1/255."""
    mean: PerChannel | None = None
    """One number, or one for each channel in the model's order."""
    std: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=4)] | None = None
    """One number, or one for each channel in the model's order."""
    channel_order: Literal["rgb", "bgr", "grey"] | None = None
    """By default rgb, or grey for an input with one channel."""
    layout: Literal["nchw", "nhwc"] | None = None
    """By default read from the input's shape."""

    @model_validator(mode="after")
    def _crops_or_pads(self) -> Self:
        if self.crop and self.pads:
            raise ValueError("a letterbox keeps the whole picture, so it has no crop. Remove one.")
        return self

    @property
    def pads(self) -> bool:
        return self.preset == "yolo" if self.letterbox is None else self.letterbox

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        return {"preset": given} if isinstance(given, str) else given


class Text(Section):
    """How a line of text becomes token ids."""

    tokenizer: Path | None = None
    """A tokenizer.json. By default the one beside the text file, or else beside the model."""
    max_length: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """Tokens kept of a line. By default the model's fixed length, the tokenizer's own, or 512."""


class Audio(Section):
    """How a recording becomes inputs. Lengths are in samples, after resampling."""

    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] | None = None
    """The model's, in hertz. By default that in its preprocessor_config.json, or 16000."""
    frame: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    """The length of one run's input. By default the model's own, or up to 30 seconds."""
    hop: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    """From the start of one frame to that of the next. By default a whole frame."""


class Data(Section):
    """How files become model inputs."""

    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] | Literal["auto", "stored"] = "auto"
    """Samples in one run of the model. `stored` feeds each file as it is."""
    labels: Path | None = None
    """A CSV of file names and classes. By default the labels.csv in the data's folder."""
    image: Image = Image()
    text: Text = Text()
    audio: Audio = Audio()
    states: dict[str, str] = Field(default_factory=dict)
    """For a streaming model: each state's input, with the output that is its next value."""
