"""What flows into a model. A data set is a `Sequence[Batch]`, usually read lazily."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantcli.numerics.arrays import Array

Feeds = Mapping[str, Array]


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
