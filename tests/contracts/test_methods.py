"""What every method in the registry has to do, on a model that gives each something to work on."""

import numpy as np
import pytest

from quantcli.registry import METHODS
from tests.decoders import gated_language_model
from tests.nets import Net
from tests.quantize.runs import calibrated


def spike(rng, shape):
    """As on a transformer's first token."""
    return np.broadcast_to(2e4 * (np.arange(shape[1]) == 0)[:, None], shape)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    net, gains = Net("methods"), np.geomspace(1, 4, 128)
    gains[:3], loud = 300, np.arange(128) < 3
    x = net.op("HardSwish", net.conv(net.op("Relu", net.conv(net.image(), 4, 4)), 4, 32))
    x = net.op(
        "HardSwish", net.op("Conv", x, net.random(32, 1, 3, 3, scale=0.4), group=32, pads=[1] * 4)
    )
    x = net.op("HardSwish", net.op("Conv", x, net.random(32, 32, 1, 1, scale=0.3)))
    x = net.op("Relu", net.conv(x, 32, 128))
    x = net.op("Transpose", net.op("Reshape", x, net.const([0, 128, 64])), perm=[0, 2, 1])
    x = net.op("LayerNormalization", x, net.const(gains), net.random(128))
    x = net.op(
        "Add", x, net.op("Mul", net.input("spike", ["batch", 64, 1], spike), net.const(loud * 1.0))
    )
    weight = net.rng.normal(0, 0.1, (128, 128)) / np.sqrt(gains)[:, None]
    net.output(net.dense(net.op("Relu", net.op("MatMul", x, net.const(weight))), 128, 16))
    return net.save(tmp_path_factory.mktemp("methods"))


def pointwise_before_hard_swish():
    net = Net("pointwise")
    net.output(net.op("HardSwish", net.op("Conv", net.image(), net.random(64, 4, 1, 1))))
    return net


def correlated_layers():
    """Few directions carry the signal, so a later layer can tell it from earlier noise."""
    net = Net("correlated")
    net.sizes["batch"] = [16]
    x = net.op("Relu", net.dense(net.input("x", ["batch", 64, 4]), 4, 64))
    net.output(net.dense(net.op("Relu", net.dense(x, 64, 64)), 64, 16))
    return net


# A model and settings for each method that has too little to gain on `source` at 8 bits.
EXAMPLES = {
    "channel_scales": (None, {"bits": {"weights": 4, "activations": "float"}}),
    "hadamard": (gated_language_model, {}),
    "pointwise": (pointwise_before_hard_swish, {}),
    "sequential": (correlated_layers, {}),
}


def up_to(name, included):
    """Each method may build on those before it."""
    count = list(METHODS).index(name) + included
    return {each: index < count for index, each in enumerate(METHODS)}


@pytest.fixture(scope="module", params=METHODS)
def trial(request, source, tmp_path_factory):
    """A method's name, its run, and a function that runs its model again."""
    name, folder = request.param, tmp_path_factory.mktemp("trial")
    build, settings = EXAMPLES.get(name, (None, {}))
    model = build().save(folder) if build else source

    def again(stem, included):
        methods, cache = up_to(name, included), folder / f"cache-{included}"
        return calibrated(
            model, folder, stem, methods=methods, cache=cache, float_layers=False, **settings
        )

    return name, again("first", True), again


@pytest.fixture(scope="module", params=[{"activation_scales": "dynamic"}, {"bits": 16}], ids=str)
def scheme(request, source, tmp_path_factory):
    """A scheme's settings, and its run with no method."""
    settings = {"effort": "fast", **request.param}
    return settings, calibrated(source, tmp_path_factory.mktemp("plain"), **settings)


def test_it_makes_the_model_more_exact_and_is_reported(trial):
    name, run, again = trial
    without = again("without", False)
    assert run.sqnr_db > without.sqnr_db + 0.2
    assert run.methods[name].kept and name not in without.methods


def test_its_statistics_survive_the_cache(trial):
    _, first, again = trial
    cached = again("cached", True)
    assert cached.report.calibration.cache.collected == 0
    assert cached.output.read_bytes() == first.output.read_bytes()


@pytest.mark.parametrize("name", METHODS)
def test_it_copes_alone_and_with_other_schemes(source, scheme, tmp_path, name):
    settings, plain = scheme
    run = calibrated(source, tmp_path, methods={name: True}, **settings)
    assert run.sqnr_db > plain.sqnr_db - 1
