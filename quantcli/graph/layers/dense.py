"""MatMul and Gemm."""

import math
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_op, operand, sole_consumer
from quantcli.graph.layers.layer import Layer
from quantcli.numerics.arrays import Array


class _Product(Layer):
    @property
    def is_dense(self) -> bool:
        return len(self.shape) == 2

    def runs(self) -> Array:
        return np.arange(self.depth).reshape(-1, self.depth if self.is_dense else self.shape[-2])


class MatMul(_Product):
    """Its bias is in the Add that follows."""

    @cached_property
    def bias(self) -> ir.Value | None:
        add = sole_consumer(self.node.outputs[0])
        addends = add.inputs if add is not None and is_op(add, "Add") else ()
        return next(
            (v for v in addends if v and _is_row(v, 1) and v.shape == self.shape[-1:]), None
        )

    @property
    def bias_add(self) -> ir.Node | None:
        return sole_consumer(self.node.outputs[0]) if self.bias else None


class Gemm(_Product):
    """An addend that is not one constant row is no bias."""

    def obstacle(self) -> str | None:
        transposed = attribute(self.node, "transA", 0)
        return super().obstacle() or ("its input is transposed (transA)" if transposed else None)

    @cached_property
    def bias(self) -> ir.Value | None:
        return addend if _is_row(addend := operand(self.node, 2), 2) else None

    @property
    def output_axis(self) -> int:
        return 0 if attribute(self.node, "transB", 0) else 1


def _is_row(value: ir.Value | None, max_rank: int) -> bool:
    content = constant(value)
    return (
        content is not None
        and content.ndim <= max_rank
        and math.prod(content.shape[:-1]) == 1
        and bool(np.isfinite(content).all())
    )
