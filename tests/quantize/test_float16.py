"""`--float16`."""

import numpy as np
import onnx
import pytest

from quantcli.system.errors import ConfigError
from tests.nets import Net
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
    x = net.op("Div", x, net.op("Sqrt", net.op("Add", power, net.const(1e-12))))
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
