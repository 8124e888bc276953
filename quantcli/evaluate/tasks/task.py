"""What a task is. This base is the task `none`, which knows only signal and noise."""

from typing import Self

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.error import Error
from quantcli.evaluate.outputs import Outputs
from quantcli.numerics.arrays import Array


class Task:
    """Every choice between two quantized models is made by its `loss`."""

    @classmethod
    def recognise(cls, model: ir.Model) -> Self | None:
        """The task, if it is what `model` does."""
        return cls()

    def loss(self, want: Outputs, got: Outputs) -> Array:
        """Rows of (signal, noise) for one batch, one for each thing that has to stay right."""
        return np.array([_signal_and_noise(array, got[name]) for name, array in want.items()])


def _signal_and_noise(want: Array, got: Array) -> tuple[float, float]:
    """For ids and text, they are the number of values and of changed ones."""
    error = Error()
    error.add(want, got)
    if error.broken:
        return 1.0, np.inf
    if error.mismatch:  # such as another number of detections
        return 1.0, 1.0
    return error.signal_and_noise if want.dtype.kind == "f" else (error.size, error.changed)
