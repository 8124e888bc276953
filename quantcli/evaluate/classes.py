"""Reading an output as a classifier's: its predictions, and which of them are right."""

import re

import numpy as np

from quantcli.numerics.arrays import Array

_SCORES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feat|pool|box|present|past|state", re.IGNORECASE)


def _class_axis(scores: Array, size: int = 1) -> int | None:
    """The last axis, or the second in an image-shaped output."""
    if scores.ndim == 1 and size > 1:  # one number for each sample
        return None
    axis = 1 if scores.ndim >= 4 else scores.ndim - 1
    return axis if scores.ndim and scores.shape[axis] > 1 else None


def count(output: Array, size: int) -> int | None:
    axis = _class_axis(output, size) if output.dtype.kind == "f" else None
    return None if axis is None else int(output.shape[axis])


def as_two(scores: Array, threshold: float) -> Array:
    """One score for each sample, as the scores of two classes."""
    x = scores.reshape(-1)
    return np.stack([np.full_like(x, threshold), x], 1)


def predictions(output: Array, size: int) -> Array | None:
    """The classes chosen for a batch of `size` samples; ids and text stand for themselves."""
    if output.dtype.kind != "f":
        return output
    axis = _class_axis(output, size)
    return None if axis is None else np.asarray(output.argmax(axis))


def looks_like_classifier(name: str, output: Array, size: int) -> bool:
    """Whether predictions mean something here, as they do not for an embedding or an image."""
    if output.dtype.kind != "f":
        return True
    axis = _class_axis(output, size)
    if axis is None:
        return False
    if _SCORES.search(name):
        return True
    if output.min() >= 0 and np.allclose(output.sum(axis), 1, atol=0.01):
        return True
    return output.ndim <= 2 and not _FEATURES.search(name)


def truth_for(labels: Array | None, output: Array, predicted: Array) -> Array | None:
    """The labels in the shape of `predicted`, or None where they are not this output's."""
    if labels is None:
        return None
    if output.dtype.kind == "f":
        axis = _class_axis(output) or 0
        if labels.dtype.kind not in "biuf" or not labels.size:
            return None
        if labels.shape == output.shape and np.allclose(labels.sum(axis), 1):
            labels = np.asarray(labels.argmax(axis))
        if labels.max() >= output.shape[axis] or np.any(labels % 1):
            return None
    if labels.size != predicted.size or (labels.dtype.kind == "U") != (output.dtype.kind == "U"):
        return None
    return labels.reshape(predicted.shape)
