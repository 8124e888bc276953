"""The rules of QNN and TensorRT, read off the graph. `make check-targets` runs their compilers."""

from collections import defaultdict

import numpy as np
import onnx
import pytest

import quantcli
from quantcli.system.errors import ConfigError, ModelError
from tests.nets import Net
from tests.quantize.runs import calibrated, mixed_net

SETTINGS_FOLLOW = ("Reshape", "Slice", "Gather", "ReduceMean", "Clip")


def encoder():
    """A table, masked attention, a normalisation, a gate and a Split."""
    net = Net("encoder")
    x = net.op(
        "Gather",
        net.random(200, 128),
        net.input("ids", [4, 12], lambda r, s: r.integers(200, size=s), "i8"),
    )
    mask = net.const(np.where(np.tri(12), 0, np.finfo("f4").min).astype("f4"))
    x = net.op("Add", x, net.attend(x, 128, lambda scores: net.op("Add", scores, mask)))
    x = net.op("LayerNormalization", x, net.const(np.linspace(1, 2, 128)), net.random(128))
    net.graph.node.append(
        onnx.helper.make_node("Split", [net.dense(x, 128, 64)], ["a", "b"], axis=2)
    )
    net.output(net.op("Mul", net.op("Tanh", "a"), net.op("Sigmoid", "b")))
    return net


def convolutions():
    net = Net("convolutions")
    x = net.op("Relu", net.conv(net.input("x", [4, 4, 8, 8]), 4, 32))
    x = net.op("Relu", net.op("Add", net.conv(net.op("Relu", net.conv(x, 32, 32)), 32, 32), x))
    net.output(
        net.op(
            "ConvTranspose", x, net.random(32, 4, 2, 2, scale=0.2), net.random(4), strides=[2, 2]
        )
    )
    return net


class Graph:
    def __init__(self, run):
        self.nodes, self.constants = onnx.load(run.output).graph.node, run.constants
        self.maker = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def of(self, *op_types):
        return [node for node in self.nodes if node.op_type in op_types]

    def grid(self, node):
        return tuple(self.constants[name].item() for name in node.input[1:])


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("build", [encoder, convolutions])
def test_under_qnn_every_operator_is_a_unit(tmp_path, build, bits):
    run = calibrated(build(), tmp_path, target="qnn", bits={"activations": bits})
    graph = Graph(run)
    for node in (node for node in graph.nodes if not node.op_type.endswith("Linear")):
        data = node.input[:1] if node.op_type in SETTINGS_FOLLOW else node.input
        sources, (reader,) = [graph.maker[name] for name in data], graph.readers[node.output[0]]
        assert node.op_type == "Relu" or {x.op_type for x in sources} == {"DequantizeLinear"}
        assert reader.op_type in ("QuantizeLinear", "Relu")
        if node.op_type in ("Reshape", "Transpose", "Slice", "Gather"):
            assert graph.grid(sources[0]) == graph.grid(reader)
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "LayerNormalization") and sources[2:]:
            assert graph.constants[sources[2].input[0]].dtype == np.int32
        fixed = {"Sigmoid": (2.0**-bits, 0), "Tanh": (2.0 ** (1 - bits), 2 ** (bits - 1))}
        assert graph.grid(reader) == fixed[node.op_type] if node.op_type in fixed else True
    assert {graph.constants[x.input[2]].dtype.name for x in graph.of("QuantizeLinear")} == {
        f"uint{bits}"
    }
    assert run.written_sqnr_db > (22 if bits == 8 else 36) and not run.reasons
    assert run.report.latency is None and run.report.kernels.target == "qnn"
    assert run.report.kernels.integer_share == 1


def test_under_qnn_tuning_raises_tensors_to_16_bits(tmp_path):
    settings = {"target": "qnn", "effort": "fast"}
    plain = calibrated(convolutions(), tmp_path, **settings)
    gates = {"min_sqnr_db": plain.written_sqnr_db + 2}
    run = calibrated(
        plain.source, tmp_path, "tuned", gates=gates, tune={"enabled": True}, **settings
    )
    tune = run.report.calibration.tune
    assert {x.raised_to for x in tune.ranking} - {None} == {"w8a16"}
    assert run.report.passed and not run.reasons
    again = calibrated(plain.source, tmp_path, "again", config=tune.config_file)
    assert again.output.read_bytes() == run.output.read_bytes()


@pytest.mark.parametrize("bits", [8, {"weights": 4, "activations": "float"}], ids=["8", "4"])
@pytest.mark.parametrize("build", [encoder, convolutions])
def test_under_tensorrt_codes_are_signed_and_feed_only_dequantizers(tmp_path, build, bits):
    run = calibrated(build(), tmp_path, target="tensorrt", bits=bits)
    graph = Graph(run)
    for node in graph.of("QuantizeLinear", "DequantizeLinear"):
        zero_point = graph.constants[node.input[2]]
        assert zero_point.dtype.name in ("int8", "int4") and not zero_point.astype(int).any()
        assert all(x.i == 64 for x in node.attribute if x.name == "block_size")
    for name, content in graph.constants.items():
        if content.dtype.name in ("int8", "int4"):
            assert all(reader.op_type.endswith("Linear") for reader in graph.readers[name])
    assert all(x.size < 4096 for x in graph.constants.values() if x.dtype == np.float32)
    for node in graph.of("Conv") if bits == 8 else ():
        assert graph.readers[node.output[0]][0].op_type != "QuantizeLinear"
    if build is convolutions and bits == 8:
        (add,) = graph.of("Add")
        assert graph.maker[add.input[1]].op_type == "DequantizeLinear"
    assert run.written_sqnr_db > (26 if bits == 8 else 12)
    assert run.report.passed or bits != 8


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("qnn", {"bits": 4}, "weights of 8 or float only"),
        ("qnn", {"bits": {"activations": "float"}}, "activations of 8 or 16 only"),
        ("qnn", {"activation_scales": "dynamic"}, "no dynamic scales"),
        ("qnn", {"gates": {"max_latency_ratio": 1}}, "cannot be timed"),
        ("tensorrt", {"bits": 16}, "weights of 4 or 8"),
        ("tensorrt", {"bits": {"weights": 4}}, "Add --weight-only"),
        ("tensorrt", {"bits": {"activations": "float"}, "block_size": 32}, "64 or 128"),
    ],
)
def test_settings_that_a_target_cannot_take_are_refused_first(target, settings, message):
    with pytest.raises(ConfigError, match=message):
        quantcli.calibrate("absent.onnx", "absent", "out.onnx", target=target, **settings)


def test_qnn_asks_for_a_fixed_shape(tmp_path):
    with pytest.raises(ModelError, match="--shape x=Nx4x8x8"):
        calibrated(mixed_net(), tmp_path, target="qnn")


def test_the_default_target_gives_every_dequantizer_a_zero_point(tmp_path):
    graph = Graph(calibrated(mixed_net(), tmp_path, effort="fast"))
    assert {len(node.input) for node in graph.of("DequantizeLinear")} == {3}


def test_a_fixed_shape_folds_what_follows_from_it(tmp_path):
    net = Net("shape")
    x = net.image()
    net.output(net.op("Reshape", net.conv(x, 4, 4), net.op("Shape", x)))
    source = net.save(tmp_path)
    report = quantcli.fuse(source, tmp_path / "o.onnx", shapes={"x": "2x4x8x8"}).report
    graph = onnx.load(tmp_path / "o.onnx").graph
    assert [node.op_type for node in graph.node] == ["Conv"] and not report.warnings
    assert [dim.dim_value for dim in graph.output[0].type.tensor_type.shape.dim] == [2, 4, 8, 8]
    for shapes, message in (({"x": [2, 5, 8, 8]}, "does not fit"), ({"y": [1]}, "no such input")):
        with pytest.raises(ConfigError, match=message):
            quantcli.fuse(source, tmp_path / "o.onnx", shapes=shapes)
