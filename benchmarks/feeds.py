"""Data as every tool but quantcli reads it: each .npz file is one batch, keyed by input name."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np


def batches(data: Path, inputs: Iterable[str]) -> Iterator[dict[str, np.ndarray]]:
    """The batches in DATA/ or DATA.npz, without labels or other arrays that are not inputs."""
    wanted = set(inputs)
    for path in sorted(data.glob("*.npz")) if data.is_dir() else [data.with_suffix(".npz")]:
        with np.load(path) as arrays:
            yield {name: arrays[name] for name in arrays if name in wanted}
