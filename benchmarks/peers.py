"""Quantize with another tool, set up as its documentation advises.

    python -m benchmarks.peers {ort-minmax,nncf} FOLDER OUT.onnx [--transformer]

Both get per-channel weights of 7 bits, their own remedy for saturation on CPUs without VNNI.
"""

import sys
import tempfile
from pathlib import Path

import onnx

from benchmarks.feeds import batches

_PER_CHANNEL_OPSET = 13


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


if __name__ == "__main__":
    peer = {"ort-minmax": with_onnxruntime, "nncf": with_nncf}[sys.argv[1]]
    peer(Path(sys.argv[2]), Path(sys.argv[3]), "--transformer" in sys.argv[4:])
