"""`--float16`."""

import numpy as np
import onnx
import pytest

from quantcli.system.errors import ConfigError
from tests.nets import Net, describe, graphs, normal, sqnr_db, uniform
from tests.nets import run as outputs
from tests.quantize.runs import calibrated, mixed_net
from tests.quantize.test_targets import encoder

HALVED = {"bits": "float", "float_type": "float16"}


@pytest.mark.parametrize("build", [mixed_net, encoder])
def test_the_whole_model_halves_and_keeps_its_types(tmp_path, build):
    run = calibrated(build(), tmp_path, **HALVED)
    before, after = (onnx.load(path).graph for path in (run.source, run.output))
    assert (before.input, before.output) == (after.input, after.output)
    assert run.report.size_ratio < 0.56 and run.sqnr_db > 50 and not run.reasons


def test_what_would_overflow_or_vanish_stays_in_float32(tmp_path):
    net = Net("extremes")
    x = net.op("Mul", net.dense(net.input("x", [64, 32]), 32, 32), net.const(300.0))
    power = net.op("ReduceMean", net.op("Mul", x, x, out="square"), axes=[1])
    x = net.op("Div", x, net.op("Sqrt", power))
    net.output(
        net.dense(
            net.op("Sub", net.op("Add", x, net.const(2000.0), out="far"), net.const(2000.0)), 32, 8
        )
    )
    run = calibrated(net, tmp_path, **HALVED, fusion={"rules": ["identity"]})
    assert "reaches" in run.reasons["/square"] and "varies by only" in run.reasons["/far"]
    assert run.sqnr_db > 50


def test_drift_is_measured_with_the_rounding_applied(tmp_path):
    net = Net("rounding")
    offsets = np.arange(32) * 64.0  # exact in float16, and spread too widely to be noticed
    x = net.op("Add", net.input("x", [64, 32]), net.const(offsets))
    net.output(net.op("Sub", net.op("Abs", x), net.const(offsets)))
    run = calibrated(net, tmp_path, **HALVED)
    x = np.load(sorted((run.source.parent / "eval").iterdir())[0])["x"]
    want = np.abs(x + offsets) - offsets
    got = np.abs(x.astype("f2") + offsets.astype("f2")) - offsets.astype("f2")
    expected = 10 * np.log10(np.square(want).sum() / np.square(got - want).sum())
    assert run.report.drift.outputs[0].sqnr_db == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("settings", [{}, {"activation_scales": "dynamic"}], ids=str)
@pytest.mark.parametrize("build", [mixed_net, encoder])
def test_quantized_layers_keep_their_kernels(tmp_path, build, settings):
    plain = calibrated(build(), tmp_path, effort="fast", **settings)
    run = calibrated(
        plain.source, tmp_path, "half", effort="fast", float_type="float16", **settings
    )
    assert run.report.kernels.integer_layers == plain.report.kernels.integer_layers
    assert run.sqnr_db > plain.sqnr_db - 1


def test_float_alone_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Add --float16"):
        calibrated(mixed_net(), tmp_path, bits="float")


def node_by_node(path, feeds):
    """The outputs with every float16 tensor rounded, as on a GPU."""
    model = onnx.load(path)
    values = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer} | feeds
    for node in model.graph.node:
        given = {name: values[name] for name in node.input if name}
        alone = onnx.helper.make_graph(
            [node],
            "node",
            [describe(name, x.shape, x.dtype) for name, x in given.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        one = onnx.helper.make_model(alone, opset_imports=model.opset_import, ir_version=8)
        values |= outputs(one, [given])[0]
    return [values[output.name] for output in model.graph.output]


def counts(net, _):
    length = net.op("Cast", net.input("n", ["batch", 1], uniform(200, 900), "i8"), to=1)
    net.output(net.op("Cast", net.op("Floor", net.op("Div", length, net.const(2.0))), to=7))
    return lambda feeds: feeds | {"n": 7 * feeds["n"] + 4001}


def angles(net, x):
    places = net.op("Cast", net.input("n", ["batch", 1], uniform(0, 200), "i8"), to=1)
    turned = net.op("MatMul", places, net.const(1e4 ** -(np.arange(64)[None] / 64)))
    net.output(net.op("Mul", x, net.op("Cos", net.op("Add", turned, net.op("Tanh", x)))))
    return lambda feeds: feeds | {"n": feeds["n"] + 7800}


def floor_under_a_divisor(net, _):
    y = net.project("x", 64, 64)
    length = net.op("Max", net.op("ReduceL2", y, axes=[-1]), net.const(1e-12))
    net.output(net.op("Mul", y, net.op("Reciprocal", length)))
    return lambda feeds: {"x": feeds["x"] * (np.arange(8)[:, None] > 0)}


def floor_under_a_log(net, _):
    y = net.project("x", 64, 16)
    bands = net.op("MatMul", net.op("Mul", y, y), net.const(net.rng.random((16, 4))))
    net.output(net.op("Log", net.op("Max", bands, net.const(1e-10))))
    return lambda feeds: {"x": feeds["x"] / 1e5}


def sampling_grid(net, x):
    across = np.stack([np.linspace(-1, 1, 1920), np.zeros(1920)], -1)[None, None]
    flow = net.op("Reshape", net.op("Tanh", net.project(x, 64, 2)), net.const([-1, 1, 1, 2]))
    grid = net.op("Add", net.op("Mul", flow, net.const(1e-3)), net.const(across))
    net.output(net.op("GridSample", net.input("picture", ["batch", 1, 1, 1920]), grid))
    return lambda feeds: feeds


@pytest.mark.parametrize(
    "chain", [counts, angles, floor_under_a_divisor, floor_under_a_log, sampling_grid]
)
def test_a_sensitive_chain_holds_beyond_the_data(tmp_path, chain):
    net = Net(chain.__name__)
    x = net.dense(net.op("Relu", net.dense(net.input("x", ["batch", 64]), 64, 256)), 256, 64)
    further = chain(net, x)
    net.output(x)
    run = calibrated(net, tmp_path, **HALVED)
    feeds = further(net.batches(1)[0])
    want, got = (
        next(iter(outputs(run.source, [feeds])[0].values())),
        node_by_node(run.output, feeds),
    )
    assert run.report.size_ratio < 0.6 and run.report.passed
    assert sqnr_db([want], got[:1]) > (200 if chain is counts else 45)


def test_quiet_samples_are_not_hidden_by_loud_ones(tmp_path):
    def some_quiet(rng, shape):
        return normal()(rng, shape) * np.where(np.arange(8)[:, None] == 0, 1e-7, 1)

    net = Net("quiet")
    y = net.project(net.input("x", ["batch", 64], some_quiet), 64, 256)
    net.output(net.op("LpNormalization", y))
    run, feeds = calibrated(net, tmp_path, **HALVED), net.batches(1)[0]
    (want,), (got,) = outputs(run.source, [feeds])[0].values(), node_by_node(run.output, feeds)
    assert sqnr_db([want[0]], [got[0]]) > 50
    assert run.report.size_ratio < 0.56  # the weight is still stored in 16 bits


def test_layers_inside_if_and_loop_are_converted(tmp_path):
    net = Net("control")
    x, branches = net.input("x", ["batch", 64]), {}
    for name in ("then_branch", "else_branch"):
        with net.subgraph() as branches[name]:
            net.graph.output.append(describe(net.dense(x, 64, 64), ["batch", 64]))
    x = net.op("If", net.switch("flag"), **branches)
    with net.subgraph() as body:
        body.input.extend([describe("i", [], "i8"), describe("go", [], bool)])
        body.input.append(describe("state", ["batch", 64]))
        body.output.append(describe(net.op("Identity", "go"), [], bool))
        body.output.append(describe(net.op("Tanh", net.dense("state", 64, 64)), ["batch", 64]))
    net.op("Loop", net.const(3), net.const(True), x, out="y", body=body)
    net.graph.output.append(describe("y", ["batch", 64]))
    run = calibrated(net, tmp_path, **HALVED)
    assert run.report.size_ratio < 0.56 and run.sqnr_db > 50 and not run.reasons
    assert len(list(graphs(onnx.load(run.output).graph))) == 4


def test_layers_behind_the_runtimes_own_operators_are_converted(tmp_path):
    net = Net("fused")
    net.model.opset_import.add(domain="com.microsoft", version=1)
    weight, bias = net.random(64, 192, scale=0.1), net.const(np.zeros(192))
    x = net.input("x", ["batch", 12, 64])
    x = net.op("Attention", x, weight, bias, num_heads=4, domain="com.microsoft")
    net.graph.output.append(describe(net.dense(x, 64, 128), ["batch", 12, 128]))
    run = calibrated(net, tmp_path, **HALVED)
    assert run.report.size_ratio < 0.56 and run.sqnr_db > 50 and not run.reasons


@pytest.mark.parametrize("attributes", [{}, {"dtype": 1}], ids=str)
def test_random_numbers_keep_their_type_and_their_seed(tmp_path, attributes):
    net = Net("noise")
    x = net.dense(net.input("x", ["batch", 64]), 64, 64)
    net.output(net.dense(net.op("Add", x, net.op("RandomNormalLike", x, **attributes)), 64, 64))
    report = calibrated(net, tmp_path, **HALVED).report
    assert report.passed and report.drift.outputs[0].sqnr_db > 50
