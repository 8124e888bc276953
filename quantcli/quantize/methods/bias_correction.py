"""Adding a layer's mean error back to its bias (Nagel et al. 2019)."""

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.methods.method import Correcting, Problem
from quantcli.quantize.transforms.flat import flat_row
from quantcli.quantize.transforms.transform import transformed_rows


class BiasCorrection(Correcting):
    """It makes the layer exact on flat areas if there are any, and otherwise on average.

    The average leaves out the rounding of activations, which has no mean outside flat areas.
    """

    def correct(self, problem: Problem, codes: Array) -> Array:
        assert problem.mean is not None
        entry = problem.input_qparams
        flat = flat_row(problem.rows) if entry else None
        row = problem.mean if flat is None else flat[None]
        exact = transformed_rows(problem.planned.layer, row, problem.transform)
        seen = exact if entry is None or flat is None else entry.snap(exact)
        return np.asarray(exact @ problem.matrix - seen @ problem.qparams.decode(codes)).reshape(-1)
