"""Conv and ConvTranspose."""

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_constant, operand
from quantcli.graph.layers.layer import Layer
from quantcli.graph.layers.patches import Window
from quantcli.numerics.arrays import Array


class Conv(Layer):
    """Its rows are patches of the input."""

    channel_axis, output_axis, is_plain = 1, 0, True

    def obstacle(self) -> str | None:
        computed = self.bias is not None and not is_constant(self.bias)
        return super().obstacle() or ("its bias is computed at run time" if computed else None)

    @property
    def bias(self) -> ir.Value | None:
        return operand(self.node, 2)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def window(self) -> Window:
        return Window.of(self.node, self.shape[2:])

    @property
    def is_pointwise(self) -> bool:
        window = self.window
        return self.groups == self.taps == max(window.strides) == 1 and not window.is_padded

    def runs(self) -> Array | None:
        if self.is_depthwise:
            return None  # the depthwise kernel widens before it adds
        return np.arange(self.depth).reshape(-1, self.taps).T.reshape(1, -1)


class ConvTranspose(Layer):
    """Its matrix only groups the scales, and its bias stays as it is."""

    channel_axis = output_axis = 1
