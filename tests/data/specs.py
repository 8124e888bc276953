"""Shorthand for the tests of data."""

import numpy as np

from quantcli.config.data import Data
from quantcli.data.open import open_data
from quantcli.runtime.samples import InputSpec


def spec(name, *shape, dtype="f4", optional=False):
    return InputSpec(name, np.dtype(dtype), shape, optional)


def opened(source, *inputs, max_samples=None, seed=0, **settings):
    """Pixels are from 0 to 1, unless the settings or an input of integers say otherwise."""
    image = settings.get("image", {})
    if isinstance(image, dict) and all(x.dtype.kind == "f" for x in inputs):
        settings["image"] = {"scale": "1/255", **image}
    return open_data(source, inputs, Data(**settings), max_samples=max_samples, seed=seed)


def numbered(count, *shape):
    """Samples that are each filled with their own index."""
    return np.arange(count, dtype="f4").repeat(int(np.prod(shape))).reshape(count, *shape)


def numbers_in(batches, name="x"):
    return [int(sample.flat[0]) for batch in batches for sample in batch.feeds[name]]


def labels_in(batches):
    return [int(label) for batch in batches for label in batch.labels]
