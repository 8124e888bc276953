"""Calibrating small models, and judging the result with onnxruntime alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import quantcli
from tests.nets import Net, graphs, run, sqnr_db, worst_sqnr_db

SAMPLES = Path(__file__).parents[2] / "sample_models"


@dataclass
class Run:
    source: Path
    output: Path
    report: quantcli.Report

    @property
    def sqnr_db(self) -> float:
        """The worst output on unseen batches, with optimizations off or on."""
        files = sorted((self.source.parent / "eval").glob("*.npz"))
        return worst_sqnr_db(self.source, self.output, [dict(np.load(file)) for file in files])

    @property
    def written_sqnr_db(self) -> float:
        """The same for the arithmetic as written, which no processor's overflow affects."""
        feeds = [dict(np.load(file)) for file in sorted((self.source.parent / "eval").iterdir())]
        want, got = (run(model, feeds) for model in (self.source, self.output))
        return min(sqnr_db(*([x[name] for x in side] for side in (want, got))) for name in want[0])

    @property
    def kernels(self) -> Counter:
        """The operators that the runtime really executes."""
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(self.output.with_suffix(".executed.onnx"))
        ort.InferenceSession(self.output, options, providers=["CPUExecutionProvider"])
        executed = onnx.load(options.optimized_model_filepath).graph
        return Counter(node.op_type for graph in graphs(executed) for node in graph.node)

    @property
    def constants(self) -> dict[str, np.ndarray]:
        tensors = onnx.load(self.output).graph.initializer
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}

    @property
    def reasons(self) -> dict[str, str]:
        return {layer.name: layer.reason for layer in self.report.calibration.left_in_float}

    @property
    def changed(self) -> dict:
        """The regions that the allocator gave another scheme than the config's."""
        return {x.name: x for x in self.report.calibration.regions if x.reason}

    @property
    def methods(self) -> dict:
        return {method.name: method for method in self.report.calibration.methods}


def calibrated(net: Net | Path, folder: Path, name: str = "out", **settings) -> Run:
    """With the config's schemes. Left to its aim, quantcli would run most toys on float kernels."""
    return aimed(net, folder, name, **{"float_layers": False, **settings})


def aimed(net: Net | Path, folder: Path, name: str = "out", **settings) -> Run:
    source = net.save(folder) if isinstance(net, Net) else net
    output = folder / f"{name}.onnx"
    data = settings.pop("data", source.parent / "calib")
    # Many of these models are toys that grow, or are spoiled on purpose.
    settings.setdefault("keep_failed", "gates" not in settings)
    report = quantcli.calibrate(source, data, output, threads=1, **settings).report
    if report.written:
        onnx.checker.check_model(output, full_check=True)
    return Run(source, output, report)


def sample(name: str, output: Path, **settings) -> quantcli.Report:
    """Calibrate a trained sample model, and measure it on its evaluation set."""
    model, data, unseen = (SAMPLES / name / x for x in ("model.onnx", "calib.npz", "eval.npz"))
    return quantcli.calibrate(model, data, output, eval_data=unseen, threads=1, **settings).report


def mixed_net() -> Net:
    """Convolutions with a residual, a Concat and pools, then dense layers."""
    net = Net("mixed")
    net.sizes["batch"] = [16]
    x = net.op("Relu", net.norm(net.conv(net.image(), 4, 8), 8))
    y = net.op("Relu", net.op("Add", net.conv(x, 8, 8), x))
    y = net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    left, right = net.op("Relu", net.conv(y, 8, 8)), net.op("Sigmoid", net.conv(y, 8, 8))
    y = net.conv(net.op("Concat", left, right, axis=1), 16, 4)
    y = net.op("Relu", net.dense(net.op("Flatten", y), 64, 64))
    y = net.op("Reshape", y, net.const([-1, 2, 32]))
    net.output(net.dense(y, 32, 10))
    return net


def uneven_net(loudest: float = 30.0, width: int = 128) -> Net:
    """A normalised input whose first channels are far louder than the rest."""
    net = Net("uneven")
    gains = np.ones(width)
    gains[:3] = loudest
    x = net.input("x", ["batch", 24, width])
    x = net.op("LayerNormalization", x, net.const(gains), net.random(width))
    weight = net.rng.normal(0, width**-0.5, (width, 64)) / gains[:, None]
    net.output(net.op("Add", net.op("MatMul", x, net.const(weight)), net.random(64, scale=0.1)))
    return net
