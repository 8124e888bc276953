"""Models as exporters and optimizers write them: each is taken, and its large weights shrink."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import quantcli
from quantcli.system.errors import ModelError
from tests.nets import Net, describe, uniform
from tests.quantize.runs import calibrated

MS = "com.microsoft"


def using(net, domain):
    net.model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return domain


def declared(net, name, dims):
    net.graph.output.append(describe(name, dims))


def recurrent(kind, gates):
    def build(net):
        weights = (net.random(2, gates * 32, 32, scale=0.15) for _ in "WR")
        x = net.input("x", [6, "batch", 32])
        net.output(net.op(kind, x, *weights, hidden_size=32, direction="bidirectional"))

    return build


def einsum(net):
    weight = net.const(net.rng.normal(size=(32, 4, 16)) * np.geomspace(1e-3, 1, 16))
    y = net.op("Einsum", net.input("x", ["batch", 6, 32]), weight, equation="...c,cde->...de")
    net.output(net.op("Div", y, net.const(np.geomspace(1e-3, 1, 16))))


def first_operand(net):
    net.output(net.op("MatMul", net.random(48, 32), net.input("x", ["batch", 32, 6])))


def transposed_input(net):
    net.output(net.op("Gemm", net.input("x", [32, 6]), net.random(32, 48), transA=1))


def vector(net):
    net.output(net.op("MatMul", net.input("x", ["batch", 2048]), net.random(2048)))


def gathered_experts(net):
    picked = net.op("Gather", net.random(3, 32, 64), net.input("i", ["batch"], uniform(0, 3), "i8"))
    net.output(net.op("MatMul", net.input("x", ["batch", 6, 32]), picked))


def behind_cast(dtype):
    def build(net):
        weight = net.op("Cast", net.const(net.rng.normal(size=(48, 32)).astype(dtype)), to=1)
        net.output(net.op("MatMul", net.input("x", ["batch", 32]), net.op("Transpose", weight)))

    return build


def float64(net):
    net.dtype = np.float64
    net.output(net.dense(net.input("x", ["batch", 32], dtype="f8"), 32, 48))


def masked_attention(net):
    x, ms = net.input("x", ["batch", 6, 32]), using(net, MS)
    lengths = net.input("lengths", ["batch"], uniform(2, 7), "i4")
    weights = net.random(32, 96, scale=0.18), net.random(96, scale=0.1)
    declared(
        net, net.op("Attention", x, *weights, lengths, num_heads=4, domain=ms), ["batch", 6, 32]
    )


def mixture(net):
    x, ms = net.input("x", ["batch", 32]), using(net, MS)
    up, down = net.random(4, 64, 32, scale=0.2), net.random(4, 32, 64, scale=0.1)
    y = net.op("MoE", x, net.input("g", ["batch", 4]), up, "", down, k=2, domain=ms)
    declared(net, y, ["batch", 32])


def fused_lookup(net):
    ids = net.input("ids", ["batch", 12], uniform(0, 200), "i4")
    mask = net.input(
        "mask", ["batch", 12], lambda _, s: np.broadcast_to(np.arange(12) < 9, s), "i4"
    )
    parts = net.random(200, 32), net.random(16, 32), "", net.random(32), net.random(32), mask
    node = onnx.helper.make_node(
        "EmbedLayerNormalization", [ids, "", *parts], ["y", "n"], domain=using(net, MS)
    )
    net.graph.node.append(node)
    declared(net, "y", ["batch", 12, 32])
    net.graph.output.append(describe("n", ["batch"], "i4"))


def shared_with_an_untaken_branch(net):
    x, flag, weight = net.input("x", [64, 48]), net.switch("flag"), net.random(48, 48)
    net.feeds["flag"], branches = lambda index: np.asarray(index < 8), {}
    for name in ("then_branch", "else_branch"):
        with net.subgraph() as branches[name]:
            net.output(net.op("MatMul", net.op("Tanh", x), weight))
    net.output(net.op("If", flag, **branches))


def fake_quantized(net, x, scale):
    grid = net.const(scale), net.const(np.int8(0))
    return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *grid), *grid)


def partly_quantized(net):
    weight = fake_quantized(net, net.random(32, 48, scale=0.2), 0.01)
    y = net.op("MatMul", fake_quantized(net, net.input("x", ["batch", 32]), 0.03), weight)
    net.output(net.dense(net.op("Tanh", y), 48, 48))


def old_dropout(net):
    net.versions(9, 4)
    node = onnx.helper.make_node("Dropout", [net.input("x", ["batch", 32])], ["kept", "mask"])
    net.graph.node.append(node)
    net.output(net.dense("kept", 32, 48))


def optional_input(net):
    kind = onnx.helper.make_optional_type_proto(describe("", ["batch", 32]).type)
    net.graph.input.append(onnx.helper.make_value_info("extra", kind))
    y = net.dense(net.input("x", ["batch", 32]), 32, 48)
    net.output(net.op("Add", y, net.op("Cast", net.op("OptionalHasElement", "extra"), to=1)))


CASES = {
    **{kind: recurrent(kind, gates) for kind, gates in {"LSTM": 4, "GRU": 3, "RNN": 1}.items()},
    **{dtype.__name__: behind_cast(dtype) for dtype in (np.float16, ml_dtypes.bfloat16)},
    **{
        build.__name__: build
        for build in (
            *(einsum, first_operand, transposed_input, vector, gathered_experts, float64),
            *(masked_attention, mixture, fused_lookup, shared_with_an_untaken_branch),
            *(partly_quantized, old_dropout, optional_input),
        )
    },
}


@pytest.mark.parametrize("bits", [8, {"weights": 4, "activations": "float"}], ids=["8", "4"])
@pytest.mark.parametrize("name", CASES)
def test_no_large_float_weight_stays(tmp_path, name, bits):
    CASES[name](net := Net(name))
    run = calibrated(net, tmp_path, bits=bits)
    assert run.sqnr_db > (28 if bits == 8 else 14)
    assert not run.report.alerts
    constants = run.constants.values()
    assert all(x.size < 1000 for x in constants if "float" in x.dtype.name)
    if bits == 8:
        before = sum(np.prod(x.dims) for x in onnx.load(run.source).graph.initializer)
        assert sum(x.size for x in constants if x.dtype == np.int8) < 1.1 * before


def test_quant_embedding_finds_the_table_of_a_fused_lookup(tmp_path):
    fused_lookup(net := Net("lookup"))
    source = net.save(tmp_path)
    report = quantcli.quant_embedding(
        source, tmp_path / "o.onnx", data=source.parent / "eval"
    ).report
    assert report.embedding.tables[0].shape == (200, 32)
    assert [output.sqnr_db > 38 for output in report.drift.outputs] == [True, True]


def test_what_was_quantized_keeps_its_integer_kernel_and_is_then_refused(tmp_path):
    partly_quantized(net := Net("partly"))
    run = calibrated(net, tmp_path)
    assert list(run.reasons.values()) == ["it is quantized already"]
    assert run.report.kernels.integer_share == 1
    with pytest.raises(ModelError, match="quantized already"):
        calibrated(run.output, tmp_path, "again", data=run.source.parent / "calib")


def test_a_map_output_is_kept_and_measured(tmp_path):
    net = Net("zipmap")
    net.output(net.op("Softmax", net.dense(net.input("x", ["batch", 32]), 32, 10), out="p"))
    source = net.save(tmp_path)
    model, helper = onnx.load(source), onnx.helper
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.node.append(
        helper.make_node(
            "ZipMap", ["p"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=range(10)
        )
    )
    kind = helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].CopyFrom(
        helper.make_value_info("maps", helper.make_sequence_type_proto(kind))
    )
    onnx.save(model, source)
    run = calibrated(source, tmp_path)
    assert onnx.load(run.output).graph.output == model.graph.output
    assert 28 < run.report.drift.outputs[0].sqnr_db < 80


def test_an_output_that_is_declared_wrongly_is_declared_anew(tmp_path):
    net = Net("declared")
    net.output(net.op("Unsqueeze", net.dense(net.input("x", [8, 32]), 32, 10), net.const([0])))
    model = onnx.load(source := net.save(tmp_path))
    model.graph.output[0].type.CopyFrom(describe("", [8, 10]).type)
    onnx.save(model, source)
    run = calibrated(source, tmp_path)
    assert run.sqnr_db > 30 and "The result declares [1,8,10]" in " ".join(run.report.warnings)


@pytest.mark.parametrize("bits", [8, {"weights": 4, "activations": "float"}], ids=["8", "4"])
def test_the_deprecated_group_normalization_keeps_its_meaning(tmp_path, bits):
    net = Net("groups")
    net.versions(18, 8)
    net.output(net.conv(net.op("Relu", net.conv(net.image(), 4, 8), out="r"), 8, 8))
    model = onnx.load(source := net.save(tmp_path))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.5, 2]), "g"))
    (node,) = (x for x in model.graph.node if x.op_type == "Relu")
    node.CopyFrom(
        onnx.helper.make_node("GroupNormalization", [*node.input, "g", "g"], ["r"], num_groups=2)
    )
    onnx.save(model, source)
    ort.InferenceSession(source)
    report = quantcli.calibrate(
        source, source.parent / "calib", tmp_path / "o.onnx", bits=bits
    ).report
    assert report.written and report.drift.outputs[0].sqnr_db > (28 if bits == 8 else 14)


def test_a_model_whose_opset_cannot_be_raised_still_shrinks(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("no adapter")

    monkeypatch.setattr(onnx.version_converter, "convert_version", fail)
    old_dropout(net := Net("old"))
    run = calibrated(net, tmp_path)
    assert run.sqnr_db > 35 and "opset could not be raised" in " ".join(run.reasons.values())
    assert any(x.dtype == np.int8 and x.size == 32 * 48 for x in run.constants.values())
