"""A layer's rows, weight and bias, as they are between transformed sites."""

import numpy as np

from quantcli.calibration.layers import Layer
from quantcli.calibration.transform import Transform
from quantcli.core.samples import Array


def transformed_rows(layer: Layer, rows: Array, entry: Transform | None) -> Array:
    """A writable copy of `rows` [R, G * K], as [G, R, K]."""
    grouped = rows.reshape(len(rows), layer.groups, -1).transpose(1, 0, 2)
    if entry is None:
        return np.array(grouped, order="C")
    if entry.shift is None:
        return np.asarray(np.multiply(grouped, layer.along_k(entry.gain)[:, None], order="C"))
    centred = np.subtract(grouped, layer.along_k(entry.shift)[:, None], order="C")
    centred *= layer.along_k(entry.gain)[:, None]
    return np.asarray(centred)


def transformed_matrix(layer: Layer, entry: Transform | None, exit_: Transform | None) -> Array:
    """The weight that maps transformed inputs to transformed outputs, less any outliers."""
    matrix = layer.matrix()
    if entry is not None:
        matrix = matrix * layer.along_k(entry.scale * (entry.gain > 0))[:, :, None]
    if exit_ is not None:
        matrix = matrix * exit_.gain.reshape(layer.groups, 1, -1)
    return matrix


def outlier_matrix(layer: Layer, entry: Transform, exit_: Transform | None) -> Array:
    """The [outliers, N] weight that is applied in float."""
    rows = layer.matrix()[0, entry.outliers]
    return np.asarray(rows if exit_ is None else rows * exit_.gain)


def transformed_bias(
    layer: Layer, entry: Transform | None, exit_: Transform | None
) -> Array | None:
    """The bias that makes up for the shifts."""
    terms = [] if (bias := layer.bias_vector()) is None else [bias]
    if entry is not None and entry.shift is not None:
        shift = layer.along_k(entry.shift * (entry.gain > 0))
        terms.append((shift[:, None] @ layer.matrix()).reshape(-1))
    if exit_ is not None and exit_.shift is not None:
        terms.append(-exit_.shift)
    if not terms:
        return None
    total = np.sum(terms, 0, dtype=np.float32)
    return np.asarray(total if exit_ is None else total * exit_.gain)
