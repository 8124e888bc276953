"""Seeded models of a chosen size, with data, as FOLDER/{model.onnx,calib/}.

python -m benchmarks.synthetic {images,nodes,large} COUNT FOLDER
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

RNG = np.random.default_rng(0)


def _normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32) * np.float32(scale)


class _Builder:
    def __init__(self, dtype: ir.DataType, shape: list) -> None:
        self.input = ir.val("x", dtype, shape)
        self.tape = ir.tape.Tape()

    def constant(self, scale: float, *shape: int, centre: float = 0.0) -> ir.Value:
        """Drawn only as it is written, so that a large model is never in memory."""
        tensor = ir.LazyTensor(
            lambda: ir.tensor(_normal(*shape, scale=scale) + np.float32(centre)),
            ir.DataType.FLOAT,
            ir.Shape(shape),
        )
        return self.tape.initializer(tensor, f"w{len(self.tape.initializers)}")

    def block(self, x: ir.Value, channels: int, gain: float) -> ir.Value:
        """Five nodes: a residual convolution with BatchNorm."""
        op = self.tape.op
        weight = self.constant((9 * channels) ** -0.5, channels, channels, 3, 3)
        statistics = [self.constant(0.05, channels, centre=centre) for centre in (1, 0, 0, 1)]
        y = op("BatchNormalization", [op("Conv", [x, weight], {"pads": [1] * 4}), *statistics])
        return op("Add", [x, op("Mul", [op("Relu", [y]), self.constant(0, 1, centre=gain)])])

    def save(self, output: ir.Value, shape: list, folder: Path, external: bool = False) -> None:
        output.name, output.dtype, output.shape = "y", ir.DataType.FLOAT, ir.Shape(shape)
        graph = ir.Graph(
            [self.input],
            [output],
            nodes=self.tape.nodes,
            initializers=self.tape.initializers,
            opset_imports={"": 18},
            name="synthetic",
        )
        data = "weights.bin" if external else None
        ir.save(ir.Model(graph, ir_version=10), folder / "model.onnx", external_data=data)


def _write_data(folder: Path, files: int, draw: Callable[[], np.ndarray]) -> None:
    (folder / "calib").mkdir(parents=True)
    for index in range(files):
        np.savez(folder / "calib" / f"{index:05}.npz", x=draw())


def images(count: int, folder: Path) -> None:
    """A small convolutional net with activations of 1 MB each, and `count` samples."""
    _write_data(folder, count, lambda: _normal(1, 3, 128, 128))
    net = _Builder(ir.DataType.FLOAT, ["n", 3, 128, 128])
    x = net.tape.op("Conv", [net.input, net.constant(0.2, 16, 3, 3, 3)], {"pads": [1] * 4})
    for _ in range(3):
        x = net.block(x, 16, gain=0.5)
    net.save(net.tape.op("GlobalAveragePool", [x]), ["n", 16, 1, 1], folder)


def nodes(count: int, folder: Path) -> None:
    """A chain of `count` nodes with tiny tensors."""
    _write_data(folder, 16, lambda: _normal(1, 8, 8, 8))
    net = _Builder(ir.DataType.FLOAT, ["n", 8, 8, 8])
    x = net.input
    for _ in range(count // 5):
        x = net.block(x, 8, gain=5 / count)
    net.save(x, ["n", 8, 8, 8], folder)


def large(megabytes: int, folder: Path) -> None:
    """An embedding table, a fifth of the size, and residual dense layers; as external data."""
    width = 2048
    rows = megabytes * 2**20 // (4 * width)
    vocabulary, layers = rows // 5, max(1, -(-(rows - rows // 5) // width))
    _write_data(folder, 16, lambda: RNG.integers(0, vocabulary, (1, 32)))
    net = _Builder(ir.DataType.INT64, ["n", 32])
    op = net.tape.op
    x = op("Gather", [net.constant(1.0, vocabulary, width), net.input])
    for _ in range(layers):
        y = op("MatMul", [x, net.constant(width**-0.5, width, width)])
        y = op("Mul", [op("Add", [y, net.constant(0.1, width)]), net.constant(layers**-0.5, width)])
        x = op("Add", [x, op("Tanh", [y])])
    net.save(x, ["n", 32, width], folder, external=True)


if __name__ == "__main__":
    build = {"images": images, "nodes": nodes, "large": large}[sys.argv[1]]
    target = Path(sys.argv[3])
    build(int(sys.argv[2]), target)
    print(json.dumps(sum(file.stat().st_size for file in target.glob("*.*")) / 2**20))
