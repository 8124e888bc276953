import numpy as np
import pytest

from quantcli.config.quantization import Observer
from quantcli.quantize.observers import pact
from tests.quantize.runs import sample


def reader():
    rng = np.random.default_rng(0)
    return pact.Reader(rng.laplace(size=(1, 500, 16)), rng.normal(size=(1, 16, 8)))


@pytest.mark.parametrize("span", [(-9, 9), (0, 9), (-1, 9)])
@pytest.mark.parametrize("alpha", [0.7, 2.5, 6.0])
def test_the_gradient_is_the_slope_of_the_straight_through_loss(span, alpha):
    layer, steps = reader(), 15

    def in_steps(alpha):
        low, high = max(span[0], -alpha), min(span[1], alpha)
        return np.clip(layer.rows, low, high) / ((high - low) / steps), (high - low) / steps

    # Straight through means that what rounding adds, counted in steps, is held constant.
    residue = np.rint(in_steps(alpha)[0]) - in_steps(alpha)[0]

    def loss(alpha):
        units, step = in_steps(alpha)
        error = ((units + residue) * step - layer.rows) @ layer.matrix
        return np.square(error).sum() / np.square(layer.rows @ layer.matrix).sum()

    found, gradient = pact.loss_and_gradient(layer, alpha, span, steps)
    assert found == pytest.approx(loss(alpha))
    assert gradient == pytest.approx((loss(alpha + 1e-7) - loss(alpha - 1e-7)) / 2e-7, rel=1e-4)


def test_alpha_reaches_the_optimum_from_both_sides_and_l2_lowers_it():
    def learned(**options):
        options = Observer(name="pact", steps=300, **options)
        return pact.learn_alpha([reader()], (-12, 12), 15, options, seed=0)[1]

    assert learned(init_value=0.5) == pytest.approx(4.9, rel=0.15)
    assert learned() == pytest.approx(4.9, rel=0.15)
    assert learned(l2=0.01) < 0.7 * learned()


def test_it_beats_the_plain_observers_at_four_bits(tmp_path):
    bits = {"weights": 8, "activations": 4}
    reports = {
        name: sample("lenet", tmp_path / "out.onnx", bits=bits, observer=name, effort="fast")
        for name in ("pact", "abs_max", "min_max")
    }
    db = {name: report.drift.outputs[0].sqnr_db for name, report in reports.items()}
    assert db["pact"] > max(db["abs_max"], db["min_max"]) + 1
    inputs = [layer.input for layer in reports["pact"].calibration.layers]
    assert all(x.alpha_after <= x.alpha_before for x in inputs)
    assert any(x.alpha_after < 0.8 * x.alpha_before for x in inputs)
    assert reports["pact"].kernels.integer_layers == 0
