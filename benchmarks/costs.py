"""The costs in quantcli/targets/, on this processor: python -m benchmarks.costs

Each operator is timed inside a chain of layers, where the runtime has chosen its memory layout.
The unit is one 8-bit multiplication of a large convolution.
"""

import time

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import GraphProto, TensorProto, helper, numpy_helper

SIDE, REPEATS = 40, 8
WIDTH, MATRICES, MANY_ROWS = 1024, 64, 64
Step = tuple[str, list[np.ndarray], dict[str, object]]
GRID = [np.array(0.05, "f4"), np.array(128, "u1")]
Q, DQ = ("QuantizeLinear", GRID, {}), ("DequantizeLinear", GRID, {})


def conv(channels: int, size: int, depthwise: bool, integer: bool) -> Step:
    shape = channels, 1 if depthwise else channels, size, size
    codes = np.random.default_rng(0).integers(-60, 60, shape)
    attributes = {"group": channels if depthwise else 1, "pads": [size // 2] * 4}
    if integer:
        weight = [codes.astype("i1"), np.array(1e-3, "f4"), np.array(0, "i1")]
        return "QLinearConv", [*GRID, *weight, *GRID], attributes
    return "Conv", [(codes / 35 / np.prod(shape[1:]) ** 0.5).astype("f4")], attributes


def per_value(channels: int, steps: list[Step]) -> float:
    """Nanoseconds that `steps` take for each value of a tensor."""
    integer = steps[0][0] == "QLinearConv"
    nodes, constants = [], []
    for index, (op_type, given, attributes) in enumerate(steps * REPEATS):
        names = [f"c{index}_{k}" for k in range(len(given))]
        constants += map(numpy_helper.from_array, given, names)
        nodes.append(helper.make_node(op_type, [f"x{index}", *names], [f"x{index + 1}"]))
        nodes[-1].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    x = np.ones((1, channels, SIDE, SIDE), "u1" if integer else "f4")
    kind = TensorProto.UINT8 if integer else TensorProto.FLOAT
    ends = [[helper.make_tensor_value_info(f"x{i}", kind, x.shape)] for i in (0, len(nodes))]
    graph = helper.make_graph(nodes, "chain", *ends, constants)
    return nanoseconds(graph, x) / REPEATS / x.size


def per_weight(rows: int, bits: int | None, integer: bool = False) -> float:
    """Nanoseconds for each weight of matrices that no cache holds. `bits` is None for float."""
    nodes, constants, rng = [], [], np.random.default_rng(0)
    for index in range(MATRICES):
        x, y, weight = f"x{index}", f"x{index + 1}", f"w{index}"
        codes, scale = rng.integers(-7, 8, (WIDTH, WIDTH)), np.float32(0.25 / WIDTH**0.5)
        if bits is None:
            constants.append(numpy_helper.from_array((codes * scale).astype("f4"), weight))
        else:
            blocks = {"block_size": 32, "axis": 0} if bits == 4 else {"axis": 1}
            scales = np.full((WIDTH // 32, WIDTH) if bits == 4 else WIDTH, scale)
            codes = codes.astype(ml_dtypes.int4 if bits == 4 else "i1")
            constants += map(numpy_helper.from_array, (codes, scales), (f"q{index}", f"s{index}"))
            nodes.append(
                helper.make_node("DequantizeLinear", [f"q{index}", f"s{index}"], [weight], **blocks)
            )
        if integer:
            nodes.append(helper.make_node("QuantizeLinear", [x, "step", "zero"], [f"{x}q"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{x}q", "step", "zero"], [f"{x}d"]))
        nodes.append(helper.make_node("MatMul", [f"{x}d" if integer else x, weight], [y]))
    constants += map(numpy_helper.from_array, GRID if integer else (), ("step", "zero"))
    ends = [
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (1, rows, WIDTH))]
        for i in (0, MATRICES)
    ]
    graph = helper.make_graph(nodes, "chain", *ends, constants)
    return nanoseconds(graph, np.ones((1, rows, WIDTH), "f4")) / MATRICES / WIDTH**2


def nanoseconds(graph: GraphProto, x: np.ndarray) -> float:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, times = ort.InferenceSession(model.SerializeToString(), options), []
    for _ in range(15):
        start = time.perf_counter()
        session.run(None, {"x0": x})
        times.append(time.perf_counter() - start)
    return 1e9 * min(times)


def main() -> None:
    unit = None
    for integer in (True, False):
        narrow, wide = (per_value(c, [conv(c, 1, False, integer)]) for c in (32, 256))
        product = (wide - narrow) / 224
        unit = unit or product
        # With few channels, a 3 x 3 layer's time is mostly that of its taps.
        few = per_value(16, [conv(16, 3, False, integer)]) - narrow - (144 - 32) * product
        aligned, unaligned = (per_value(c, [conv(c, 3, True, integer)]) / 9 for c in (128, 120))
        print(
            f"{'integer' if integer else 'float'}: product {product / unit:.1f}, "
            f"output {(narrow - 32 * product) / unit:.0f}, tap {few * 16 / 9 / unit:.0f}, "
            f"depthwise product {aligned / unit:.0f}, unaligned {unaligned / aligned:.1f}"
        )
    layer = conv(64, 1, False, True)
    scale = "Mul", [np.linspace(1, 2, 64, dtype="f4").reshape(-1, 1, 1)], {}
    plain, converted, scaled = (
        per_value(64, [layer, *steps])
        for steps in ([], [DQ, ("Abs", [], {}), Q], [DQ, scale, ("Abs", [], {}), Q])
    )
    print(f"conversion {(converted - plain) / 2 / unit:.0f}, Mul {(scaled - converted) / unit:.0f}")
    floats, swish = conv(64, 1, False, False), ("HardSwish", [], {})
    alone, fused = (per_value(64, [floats, *steps]) for steps in ([], [swish]))
    unfused = per_value(64, [layer, DQ, swish, Q]) - converted - (fused - alone)
    layout = (per_value(64, [layer, DQ, floats, Q]) - converted - alone) / 2
    print(f"unfused HardSwish {unfused / unit:.0f}, layout {layout / unit:.0f}")
    kernels = {"integer": (8, True), "float": (None,), "packed w8": (8,), "packed w4": (4,)}
    for name, form in kernels.items():
        one, many = (per_weight(rows, *form) for rows in (1, MANY_ROWS))
        product = (many - one) / (MANY_ROWS - 1)
        print(f"{name} MatMul: product {product / unit:.1f}, weight {(one - product) / unit:.1f}")


if __name__ == "__main__":
    main()
