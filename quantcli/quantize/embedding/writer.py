"""Adding decoder nodes to a graph, at any opset from 11 on."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import DECODER_MARK, Editor, opset
from quantcli.numerics.arrays import Array

# Negative ids and axes, Round, and Clip with inputs.
MIN_OPSET = 11
_AXES_BECAME_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18}


@dataclass(frozen=True)
class Writer:
    """Writes the nodes that replace, or feed, `anchor`."""

    editor: Editor
    anchor: ir.Node

    def op(
        self, op_type: str, *inputs: ir.Value | Array | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """One more node. Arrays among the inputs become constants."""
        stem = f"{self.anchor.name or ''}/table/{op_type}"
        operands = [
            self.editor.constant(x, f"{stem}_operand") if isinstance(x, np.ndarray) else x
            for x in inputs
        ]
        node = self.editor.node(op_type, operands, stem, domain, **attributes)
        if domain:
            self.editor.model.opset_imports.setdefault(domain, 1)
        node.metadata_props.update(DECODER_MARK)
        self.anchor.prepend(node)
        return node.outputs[0]

    def along(self, op_type: str, x: ir.Value, axis: int) -> ir.Value:
        """An operator whose `axes` is an attribute in old opsets and an input in new ones."""
        if opset(self.editor.model) >= _AXES_BECAME_INPUT[op_type]:
            return self.op(op_type, x, ints([axis]))
        return self.op(op_type, x, axes=[axis])

    def cast(self, x: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        return x if source == target else self.op("Cast", x, to=int(target))

    def widened(self, part: ir.Value | None) -> ir.Value:
        """A stored part in float32. The runtime casts it once, when it loads the model."""
        assert part is not None and part.const_value is not None
        return self.cast(part, part.const_value.dtype, ir.DataType.FLOAT)

    def replace_anchor(self, result: ir.Value) -> None:
        """Let `result` take the name and the readers of the anchor's output."""
        self.editor.take_over(self.anchor.outputs[0], result)


ints = partial(np.array, dtype=np.int64)
floats = partial(np.array, dtype=np.float32)
