"""The types that all arithmetic is written in."""

import math
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Span = tuple[float, float]
UNBOUNDED: Span = (-math.inf, math.inf)
