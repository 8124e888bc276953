"""Reading an output as a classifier's: its predictions, and which of them are right."""

import re

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.masks import without_masks

SCORE_NAMES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feat|pool|box|present|past|state", re.IGNORECASE)
# Probabilities beyond these differ in nothing that a user would see.
_SURE, _LEAST_PROBABILITY = 1e-3, 1e-6
_MANY_CLASSES = 8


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
    if SCORE_NAMES.search(name):
        return True
    if _are_probabilities(output, axis):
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


def is_known(labels: Array) -> Array:
    """A negative label marks a position to ignore."""
    return np.ones(labels.shape, bool) if labels.dtype.kind == "U" else labels >= 0


def as_logits(pair: tuple[Array, Array], size: int, is_sigmoid: bool) -> list[Array] | None:
    """Two models' scores as logits, without the offset that a softmax would not see.

    None if the first model's are no scores of classes.
    """
    if is_sigmoid:
        bounded = (np.clip(x, _SURE, 1 - _SURE, dtype=np.float32) for x in pair)
        return [np.log(p / (1 - p)) for p in bounded]
    axis = _class_axis(pair[0], size)
    if axis is None:
        return None
    if _are_probabilities(pair[0], axis):
        logits = [np.log(np.maximum(x, _LEAST_PROBABILITY, dtype=np.float32)) for x in pair]
    elif pair[0].shape[axis] >= _MANY_CLASSES:
        logits = list(without_masks(*(x.astype(np.float32) for x in pair)))
    else:  # a few numbers may as well be a prediction, whose offset counts
        return None
    return [x - x.mean(axis, keepdims=True) for x in logits]


def _are_probabilities(output: Array, axis: int) -> bool:
    return bool(output.min() >= 0 and np.allclose(output.sum(axis), 1, atol=0.01))
