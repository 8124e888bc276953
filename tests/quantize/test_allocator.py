"""Norms that stay unfolded, rare events, and the harms that the allocator goes by."""

import numpy as np
import onnx
import pytest

from quantcli.quantize.allocate.problem import Problem
from tests.decoders import gated_language_model
from tests.nets import Net
from tests.quantize.runs import aimed, calibrated, mixed_net, uneven_net

TUNE = {"enabled": True}


def raw_columns(alarm=False):
    """Columns that differ a billionfold, with a norm before the first layer."""
    net, sizes = Net("columns"), np.geomspace(1e-3, 1e6, 32)
    net.sizes["batch"] = [64]
    x = net.input("x", ["batch", 32], lambda rng, shape: sizes * rng.normal(1000, 1, shape))
    parameters = np.ones(32), np.zeros(32), 1000 * sizes, sizes**2
    x = net.op("BatchNormalization", x, *map(net.const, parameters), epsilon=0.0, out="norm")
    x = net.op("Relu", net.op("Gemm", x, net.random(32, 128, scale=0.2), out="first"))
    x = net.dense(net.op("Relu", net.dense(x, 128, 128)), 128, 1 if alarm else 8)
    if alarm:
        x = net.op("Sigmoid", net.op("Sub", net.op("Mul", x, net.const(10.0)), net.const(5.0)))
    net.output(x)
    return net


def test_a_norm_that_would_ruin_the_next_layer_is_left_unfolded(tmp_path):
    run = aimed(raw_columns(), tmp_path)
    assert run.changed["/norm"].scheme == "unfolded" and run.sqnr_db > 28
    assert calibrated(run.source, tmp_path, "folded", float_layers=False).sqnr_db < 20


def test_the_tuned_config_leaves_it_unfolded_too(tmp_path):
    run = calibrated(raw_columns(), tmp_path, gates={"min_sqnr_db": 38}, tune=TUNE, effort="fast")
    assert run.report.passed and run.report.size_ratio < 0.6
    again = calibrated(run.source, tmp_path, "again", config=run.report.tuned_config)
    assert again.output.read_bytes() == run.output.read_bytes()


def test_a_gate_on_rare_events_is_not_left_to_fixed_ranges(tmp_path):
    run = calibrated(
        raw_columns(alarm=True), tmp_path, gates={"min_sqnr_db": -200}, tune=TUNE, keep_failed=True
    )
    assert run.kernels["QuantizeLinear"] == 0 and run.report.size_ratio < 0.4
    assert any("rare events" in region.reason for region in run.changed.values())


@pytest.mark.parametrize("pattern", ["/norm", "*norm"])
def test_exclude_keeps_a_node_from_being_folded_into_a_layer(tmp_path, pattern):
    run = calibrated(raw_columns(), tmp_path, exclude=pattern, effort="fast")
    (norm,) = (node for node in onnx.load(run.output).graph.node if node.name == "/norm")
    assert norm.op_type == "BatchNormalization" and not norm.metadata_props
    assert run.sqnr_db > 25 and run.report.kernels.integer_share == 1


@pytest.mark.parametrize(("pattern", "stays"), [("/n*", False), ("/norm", True)])
def test_a_node_that_is_excluded_with_its_layer_stays_only_if_named(tmp_path, pattern, stays):
    run = calibrated(raw_columns(), tmp_path, exclude=[pattern, "/first"], effort="fast")
    assert ("/norm" in [node.name for node in onnx.load(run.output).graph.node]) == stays


def test_exclude_takes_a_node_that_fusion_only_removes(tmp_path):
    net = Net("dropped")
    x = net.op("Identity", net.dense(net.input("x", ["batch", 64]), 64, 64), out="same")
    net.output(net.dense(x, 64, 64))
    plain = calibrated(net, tmp_path, effort="fast")
    run = calibrated(plain.source, tmp_path, "named", exclude="/same", effort="fast")
    assert run.output.read_bytes() == plain.output.read_bytes()


@pytest.mark.parametrize(
    ("net", "settings"),
    [
        (mixed_net, {}),
        (uneven_net, {}),
        (mixed_net, {"activation_scales": "dynamic"}),
        (mixed_net, {"bits": {"activations": "float"}, "decode_at_load": True}),
        (gated_language_model, {"methods": {"hadamard": True, "equalisation": True}}),
    ],
)
def test_the_harms_add_up_to_the_noise_of_the_whole_model(tmp_path, monkeypatch, net, settings):
    """Which they do only if each probe undoes the transforms of its layer."""
    solve, found = Problem.solve, []

    def noting(problem, *given):
        outcome = solve(problem, *given)
        found.append((outcome.allocation.alone_db, problem.score({}).pooled))
        return outcome

    monkeypatch.setattr(Problem, "solve", noting)
    methods = {"sequential": False, "rounding": False, **settings.get("methods", {})}
    settings = settings | {"methods": methods, "gates": {"min_sqnr_db": 70}}
    calibrated(net(), tmp_path, tune=TUNE, **settings)
    alone_db, whole_db = found[0]
    added_db = -10 * np.log10(sum(10 ** (-db / 10) for db in alone_db.values()))
    assert added_db == pytest.approx(whole_db, abs=1.5)
