"""Whether this machine's integer kernels overflow on full-range weights."""

import numpy as np
import onnx_ir as ir

from quantcli.core.samples import Batch
from quantcli.graph.session import Runtime, Session

_SIZE = 32


def saturates(runtime: Runtime) -> bool:
    """Multiply the largest codes, and see whether the sum is right."""
    x, y = ir.val("x", ir.DataType.UINT8, (_SIZE, _SIZE)), ir.val("y", ir.DataType.INT32)
    weight = ir.val("w", const_value=ir.tensor(np.full((_SIZE, _SIZE), 127, np.int8)))
    node = ir.node("MatMulInteger", [x, weight], outputs=[y])
    graph = ir.Graph(
        [x], [y], nodes=[node], initializers=[weight], opset_imports={"": 13}, name="probe"
    )
    batch = Batch({"x": np.full((_SIZE, _SIZE), 255, np.uint8)}, _SIZE, "a probe")
    found = Session(ir.Model(graph, ir_version=8), runtime).run(batch)["y"]
    return bool((found != 255 * 127 * _SIZE).any())
