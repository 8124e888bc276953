"""Quantize with another tool, set up as its documentation advises.

    python -m benchmarks.peers {ort-minmax,nncf,plain-weights} FOLDER OUT.onnx [--transformer]

The two tools get per-channel weights of 7 bits, their own remedy for saturation on CPUs without
VNNI. `plain-weights` is no tool, but the simplest thing that could work.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from benchmarks.feeds import batches

_PER_CHANNEL_OPSET, _SMALLEST_WEIGHT = 13, 1024


def _load(folder: Path) -> onnx.ModelProto:
    model = onnx.load(folder / "model.onnx")
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        return onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    return model


def _load_preprocessed(folder: Path) -> onnx.ModelProto:
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "before.onnx"), Path(scratch, "after.onnx")
        onnx.save(_load(folder), before)
        quant_pre_process(before, after, skip_symbolic_shape=True)
        return onnx.load(after)


def with_onnxruntime(folder: Path, output: Path, transformer: bool) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    model = _load_preprocessed(folder)
    remaining = batches(folder / "calib", [value.name for value in model.graph.input])

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(remaining, None)

    quantize_static(
        model,
        output,
        Reader(),
        op_types_to_quantize=["MatMul", "Gemm", "Conv"] if transformer else None,
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
    )


def with_nncf(folder: Path, output: Path, transformer: bool) -> None:
    import nncf

    model = _load(folder) if transformer else _load_preprocessed(folder)
    data = list(batches(folder / "calib", [value.name for value in model.graph.input]))
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    quantized = nncf.quantize(
        model,
        nncf.Dataset(data),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(data),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=advanced,
    )
    onnx.save(quantized, output)


def _summed_axes(node: onnx.NodeProto, rank: int) -> tuple[int, ...]:
    is_transposed = any(x.name == "transB" and x.i for x in node.attribute)
    outputs_first = node.op_type in ("Conv", "Gather") or is_transposed
    return tuple(range(1, rank)) if outputs_first else tuple(range(rank - 1))


def with_plain_weights(folder: Path, output: Path, transformer: bool) -> None:
    """Each weight is rounded to 8 bits with a scale for each output, and decoded at load."""
    model = onnx.load(folder / "model.onnx")
    graph = model.graph
    stored = {x.name: x for x in graph.initializer}
    stored |= {x.output[0]: x.attribute[0].t for x in graph.node if x.op_type == "Constant"}
    nodes, done = [], set()
    for node in graph.node:
        index = {"Conv": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}.get(node.op_type)
        tensor = None if index is None else stored.get(name := node.input[index])
        is_float = tensor is not None and tensor.data_type == tensor.FLOAT  # and not yet rounded
        if is_float and np.prod(tensor.dims) >= _SMALLEST_WEIGHT:
            weight = to_array(tensor)
            step = np.abs(weight).max(_summed_axes(node, weight.ndim), keepdims=True) / 127
            codes = np.divide(weight, step, out=np.zeros_like(weight), where=step > 0)
            tensor.CopyFrom(from_array(codes.round().astype(np.int8), tensor.name))
            graph.initializer.append(from_array(step, f"{name}_step"))
            nodes.append(make_node("Cast", [name], [f"{name}_cast"], to=tensor.FLOAT))
            nodes.append(make_node("Mul", [f"{name}_cast", f"{name}_step"], [f"{name}_float"]))
            done.add(name)
        node.input[:] = [f"{x}_float" if x in done else x for x in node.input]
        nodes.append(node)
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, "plain", graph.input, graph.output, graph.initializer)
    )
    onnx.save(model, output)


if __name__ == "__main__":
    peers = {"ort-minmax": with_onnxruntime, "nncf": with_nncf, "plain-weights": with_plain_weights}
    peer = peers[sys.argv[1]]
    peer(Path(sys.argv[2]), Path(sys.argv[3]), "--transformer" in sys.argv[4:])
