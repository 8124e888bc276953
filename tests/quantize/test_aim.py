"""What `calibrate` does where the config leaves the schemes open."""

import pytest

from quantcli.quantize.allocate import harm
from quantcli.quantize.record import NO_FASTER
from quantcli.reports.views import calibration
from tests.nets import Net, describe, op_types
from tests.quantize.runs import aimed, calibrated


def dense(levels=1.0):
    """Integer kernels are much faster on it. Its samples' loudness differs by up to `levels`."""

    def samples(rng, shape):
        return rng.normal(size=shape) * levels ** rng.random((shape[0], 1))

    net = Net("dense")
    net.sizes["batch"] = [32]
    x = net.op("Relu", net.project(net.input("x", ["batch", 128], samples), 128, 256))
    net.output(net.project(x, 256, 128))
    return net


def mobile(activation="HardSwish"):
    """Few channels and a depthwise layer, on which integers cost more than they save."""
    net = Net("mobile")
    x = net.conv(net.image(), 4, 24)
    x = net.op(activation, x, *[net.random(24, 1, 1, scale=0.3)] * (activation == "PRelu"))
    x = net.op("Conv", x, net.random(24, 1, 5, 5, scale=0.2), group=24, pads=[2] * 4)
    net.output(net.op("Conv", net.op("HardSwish", x), net.random(48, 24, 1, 1, scale=0.2)))
    return net


def told(run):
    return dict(calibration.facts(run.report.calibration)).get("Aim", "")


def test_a_model_that_passes_at_once_keeps_its_integers_and_pays_for_no_probe(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(harm, "Probe", lambda *_: pytest.fail("harms were measured"))
    run = aimed(dense(), tmp_path)
    aim = run.report.calibration.aim
    assert run.report.kernels.integer_share == 1 and not run.changed and not told(run)
    assert aim.reached_db > aim.aim_db == 30 and aim.fastest_db is None


@pytest.mark.parametrize("target", ["ort-cpu", "ort-vnni"])
def test_where_integers_buy_no_time_the_weights_alone_have_8_bits(tmp_path, target):
    run = aimed(mobile(), tmp_path, target=target)
    assert {(x.scheme, x.reason) for x in run.changed.values()} == {("w8 at load", NO_FASTER)}
    assert len(run.changed) == 3 and not {"QuantizeLinear", "Cast"} & set(run.kernels)
    assert run.sqnr_db > 38 and "no faster in 3 layers" in told(run)


def test_a_model_under_the_aim_is_corrected(tmp_path):
    run = aimed(dense(levels=1e4), tmp_path)
    aim = run.report.calibration.aim
    assert run.report.passed and run.report.size_ratio < 0.3
    assert aim.fastest_db < 20 and aim.reached_db > 30 and "more time" in told(run)
    assert run.report.drift.outputs[0].by_sample[0].bad_db > 30


def test_layers_that_get_16_bit_activations_are_not_said_to_be_float(tmp_path):
    def samples(rng, shape):
        return rng.normal(size=shape) * 300 ** rng.random((shape[0], 1))

    net = Net("deep")
    x = net.input("x", [32, 64], samples)
    for _ in range(6):
        x = net.op("Relu", net.op("MatMul", x, net.random(64, 64, scale=0.18)))
    net.output(x)
    run = aimed(net, tmp_path, target="qnn")
    assert {x.scheme for x in run.changed.values()} == {"w8a16"}
    assert NO_FASTER not in {x.reason for x in run.changed.values()}
    assert "more time" in told(run) and "float" not in told(run)


@pytest.mark.parametrize(
    "own", [{"bits": 8}, {"observer": "mse"}, {"mode": "smart"}, {"effort": "fast"}]
)
def test_a_scheme_of_the_users_stands_and_only_the_floor_applies(tmp_path, own):
    report = aimed(dense(levels=1e4), tmp_path, **own).report
    assert report.kernels.integer_share == 1 and report.calibration.aim is None and report.alerts


def test_so_does_a_layer_that_the_config_singles_out(tmp_path):
    run = aimed(mobile(), tmp_path, overrides=[{"match": "/conv_3", "observer": "min_max"}])
    assert run.kernels["QLinearConv"] == 1 and "/conv_3" not in run.changed


@pytest.mark.parametrize("net", [mobile, lambda: dense(levels=1e4)])
def test_it_keeps_to_the_integer_share_of_a_gate_or_a_baseline(tmp_path, net):
    earlier = calibrated(net(), tmp_path)
    (tmp_path / "base.json").write_text(earlier.report.model_dump_json())
    for gates in ({"min_integer_share": 1}, {"baseline": tmp_path / "base.json"}):
        assert aimed(earlier.source, tmp_path, "new", gates=gates).report.kernels.integer_share == 1


def cancelling():
    """Its weights' rows nearly cancel on the data, so 8 bits leave little of the result."""

    def alike(rng, shape):
        return rng.normal(size=shape) + 300 * rng.normal(size=(shape[0], 1))

    net = Net("cancelling")
    weight = net.rng.normal(size=(256, 256))
    net.output(
        net.op("MatMul", net.input("x", ["batch", 256], alike), net.const(weight - weight.mean(0)))
    )
    return net


def test_weights_get_wider_where_nothing_else_gets_over_the_floor(tmp_path):
    run = aimed(cancelling(), tmp_path, methods={"rounding": False, "sequential": False})
    assert [x.scheme for x in run.changed.values()] == ["w16"] and run.report.passed
    gated = aimed(run.source, tmp_path, "small", gates={"max_size_ratio": 0.3}).report
    assert gated.size_ratio < 0.3


@pytest.mark.parametrize(
    ("methods", "changes"),
    [({"float_stem": True}, True), ({"float_stem": False, "float_depthwise": False}, False)],
)
def test_a_stored_config_with_the_former_methods_keeps_its_effect(tmp_path, methods, changes):
    effort = "fast" if changes else "balanced"
    (tmp_path / "c.yaml").write_text(f"methods: {methods}\neffort: {effort}")
    assert bool(aimed(mobile(), tmp_path, config=tmp_path / "c.yaml").changed) == changes


@pytest.mark.parametrize(
    ("settings", "is_kept"),
    [
        ({}, False),
        ({"bits": 8}, False),
        ({"fusion": {"disable": "prelu"}}, True),
        ({"target": "tensorrt"}, True),
    ],
)
def test_a_prelu_is_split_only_for_onnxruntime(tmp_path, settings, is_kept):
    run = aimed(mobile("PRelu"), tmp_path, **settings)
    assert ("PRelu" in op_types(run.output)) == is_kept and run.sqnr_db > 25


def test_a_weight_that_a_loop_carries_gets_smaller(tmp_path):
    net = Net("carried")
    x = net.input("x", [8, 128])
    with net.subgraph() as body:
        body.input.extend([describe("i", [], "i8"), describe("go", [], bool)])
        body.input.extend([describe("h", [8, 128]), describe("w", [128, 128])])
        state = net.op("Tanh", net.op("MatMul", "h", net.op("Transpose", "w")))
        net.output(net.op("Identity", "go"), state, net.op("Identity", "w"))
    weight = net.random(128, 128, scale=0.09)
    last = net.op("Loop", net.const(3), net.const(True), x, weight, body=body)
    net.graph.node[-1].output.append("unused")
    net.graph.output.append(describe(last, [8, 128]))
    run = aimed(net, tmp_path)
    assert run.report.size_ratio < 0.3 and run.sqnr_db > 30
