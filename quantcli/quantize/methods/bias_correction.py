"""Adding a layer's mean error back to its bias (Nagel et al. 2019)."""

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.methods.method import Correcting, Problem


class BiasCorrection(Correcting):
    """It makes the layer exact on flat areas if there are any, and otherwise on average.

    The average leaves out the rounding of activations, which has no mean outside flat areas.
    """

    def correct(self, problem: Problem, rounded: Array, earlier: Array) -> Array:
        entry, flat = problem.input_qparams, problem.inputs.flat
        if entry is not None and flat is not None:
            return np.asarray(flat @ problem.matrix - entry.snap(flat) @ rounded)
        mean = problem.inputs.exact.mean(1, keepdims=True)
        return np.asarray(mean @ problem.matrix - mean @ rounded)
