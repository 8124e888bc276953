"""What flows into a model. A data set is a `Sequence[Batch]`, usually read lazily."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from quantcli.numerics.arrays import Array

Feeds = Mapping[str, Array]
# Which data something is measured on.
Origin = Literal["eval_data", "held_out", "calibration", "data", "generated"]
REMEDY = "Check that the data suits the model."


@dataclass(frozen=True)
class InputSpec:
    """One model input. A dimension is a size, a symbol or unknown; so may the rank be."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    optional: bool = False


@dataclass(frozen=True)
class Batch:
    """One run's worth of inputs: `size` samples, from the place that `source` names."""

    feeds: Feeds
    size: int
    source: str
    labels: Array | None = None
    # Where each sample came from, if that is known.
    sources: Sequence[str] = ()
    # What to do if the model fails on it.
    remedy: str = REMEDY
    # For sound, the length of each sample.
    seconds: float | None = None

    @property
    def token_input(self) -> str | None:
        """The input that holds token ids."""
        for name, x in self.feeds.items():
            if x.dtype.kind in "iu" and x.ndim == 2 and not re.search("mask|type|pos|seg", name):
                return name
        return None

    def source_of(self, index: int) -> str:
        if index < len(self.sources):
            return self.sources[index]
        return self.source if self.size == 1 else f"{self.source} (sample {index})"
