"""Give the sample models' results to the vendors' own compilers. No accelerator is needed.

    python -m benchmarks.compilers QUANTCLI

It runs in an environment that has requirements/compilers.txt, and exits 1 if any check fails.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

SAMPLES = Path(__file__).parents[1] / "sample_models"
_LEAST_DB = 10.0


def _cpu(model: Path, feeds: dict) -> np.ndarray:
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)[0]


def _agreement(want: np.ndarray, got: np.ndarray) -> str:
    db = 10 * np.log10(np.square(want).sum() / np.square(want - got.reshape(want.shape)).sum())
    if not db > _LEAST_DB:
        raise RuntimeError(f"only {db:.1f} dB from float")
    return f"{db:.1f} dB from float"


def qnn(model: Path, feeds: dict, want: np.ndarray) -> str:
    import onnxruntime_qnn as plugin

    if all(device.ep_name != plugin.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    chip = {"htp_arch": "75", "soc_model": "57", "offload_graph_io_quantization": "0"}
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.EP_NAME]
    options.add_provider_for_devices(devices, {"backend_path": plugin.get_qnn_htp_path(), **chip})
    session = ort.InferenceSession(model, options)
    parts = session.get_provider_graph_assignment_info()
    if [part.ep_name for part in parts] != [plugin.EP_NAME]:
        left = {x.op_type for p in parts if p.ep_name != plugin.EP_NAME for x in p.get_nodes()}
        raise RuntimeError(f"{len(parts)} partitions; on the CPU: {sorted(left)}")
    return f"one partition; simulated, {_agreement(want, session.run(None, feeds)[0])}"


def tensorrt(model: Path, *_: object) -> str:
    import tensorrt_rtx_libs  # noqa: F401, I001 (the bindings need its libraries loaded)
    import tensorrt_rtx_bindings as trt

    log = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, settings = trt.OnnxParser(network, log), builder.create_builder_config()
    if not parser.parse_from_file(str(model)):
        raise RuntimeError(parser.get_error(0))
    settings.num_compute_capabilities = 1
    settings.set_compute_capability(trt.ComputeCapability.SM89, 0)
    if not builder.build_serialized_network(network, settings):
        raise RuntimeError("no engine")
    return "compiled, not run"


def openvino(model: Path, feeds: dict, want: np.ndarray) -> str:
    sys.modules["openvino_telemetry"] = None  # so that it reports to no one
    import openvino as ov

    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return f"run, {_agreement(want, compiled(feeds)[0])}"


# The runtime, whether it needs fixed shapes, and the flags.
CHECKS = [
    (qnn, True, "--target qnn"),
    (qnn, True, "--target qnn --activation-bits 16"),
    (tensorrt, True, "--target tensorrt"),
    (tensorrt, True, "--target tensorrt --weight-only --bits 4"),
    (tensorrt, True, "--target tensorrt --float16"),
    (openvino, False, ""),
    (openvino, False, "--bits 4"),
]


def _narrowed(check: object, done: subprocess.CompletedProcess) -> str:
    """QNN and OpenVINO narrow 64-bit integers, so even the float model would be wrong there."""
    if check is qnn and done.returncode != 2:
        raise RuntimeError("a model that hashes its ids was not refused")
    return "refused, as it hashes its ids" if check is qnn else "not tried, as it hashes its ids"


def main(quantcli: str) -> int:
    failures = 0
    for source in sorted(x.with_name("model.onnx") for x in SAMPLES.glob("*/eval.npz")):
        arrays, data = np.load(source.with_name("eval.npz")), source.with_name("calib.npz")
        feeds = {x.name: arrays[x.name][:4] for x in ort.InferenceSession(source).get_inputs()}
        shapes = [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in feeds.items()]
        has_table = any(x.dtype.kind == "i" for x in feeds.values())
        hashes = any(node.op_type == "Mod" for node in onnx.load(source).graph.node)
        for check, fixed, flags in CHECKS if has_table else CHECKS[:-1]:
            with tempfile.TemporaryDirectory() as scratch:
                result = Path(scratch, "model.onnx")
                command = [quantcli, "calibrate", source, "--data", data, "-o", result, "-q"]
                if check is openvino and flags:  # the tables alone
                    command[1] = "quant-embedding"
                # The gate replaces the floor, since the question is whether a model compiles.
                command += ["--effort=fast", "--min-sqnr=0", *flags.split(), *shapes * fixed]
                try:
                    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
                    if hashes and check is not tensorrt:
                        outcome = _narrowed(check, done)
                    elif done.returncode:
                        raise RuntimeError(done.stderr)
                    else:
                        outcome = check(result, feeds, _cpu(source, feeds))
                except Exception as error:  # each compiler has errors of its own
                    failures, outcome = failures + 1, f"FAILED: {error}"
            print(f"{source.parent.name}, {check.__name__} {flags}: {outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
