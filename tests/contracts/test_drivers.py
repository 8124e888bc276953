"""What every driver in the registry has to do, given a model of its kind."""

from contextlib import chdir

import numpy as np
import pytest

import quantcli
from quantcli import registry
from quantcli.config.schema import Config
from quantcli.model.layout import layout_of
from quantcli.model.opening import open_model
from quantcli.model.runner import Runner
from quantcli.quantize.samples import open_samples
from quantcli.runtime.session import Runtime
from tests.decoders import export
from tests.nets import Net
from tests.program.apps import PIPELINE, app, pipeline_models, record
from tests.quantize.runs import mixed_net


def generating(folder):
    return export(folder / "model", "encoder_model.onnx", "decoder_model_merged.onnx")


def stream(folder):
    net = Net("stream")
    net.sizes["batch"] = [8]
    state = net.dense(net.input("state_in", ["batch", 64]), 64, 64)
    state = net.op("Add", state, net.dense(net.input("x", ["batch", 64]), 64, 64))
    state = net.op("Tanh", state, out="state_out")
    net.output(net.dense(state, 64, 64), state)
    return net.save(folder), folder / "calib"


def plain(folder):
    return mixed_net().save(folder), folder / "calib"


def recorded(folder):
    with chdir(folder):
        pipeline_models()
        record([*app(PIPELINE), "0", "96"], check=True)
    return folder / "rec", None


EXAMPLES = {"recorded": recorded, "generating": generating, "stream": stream, "plain": plain}


@pytest.fixture(scope="module", params=registry.DRIVERS)
def example(request, tmp_path_factory):
    """The driver's name, a model's path, and its data."""
    return request.param, *EXAMPLES[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def opened(example):
    """A model that is run as one, and some samples. Those of a recording are run one by one."""
    _, path, data = example
    model = open_model(path, layout_of(path), Config())
    if data is None:
        data, path = model.driver.calls_of(model.driver.main, Config()), model.main.path
        model = open_model(path, layout_of(path), Config())
    return model, open_samples(model, Config(), data, None).validation


def test_it_recognises_its_model(example):
    name, path, _ = example
    driver = open_model(path, layout_of(path), Config()).driver
    assert type(driver) is registry.load(registry.DRIVERS[name])


def test_a_model_that_follows_itself_gives_the_same_results(opened):
    model, data = opened
    runner = Runner.load(model, Runtime(threads=1))
    for batches in (model.driver.samples(data), model.driver.made_up(0, Runtime(threads=1))):
        pairs = list(runner.beside([runner.run(batch) for batch in batches], batches))
        assert pairs
        for want, got, _ in pairs:
            assert want.keys() == got.keys() and sum(got.seconds) > 0
            assert all(np.array_equal(want[name], got[name]) for name in want)


def test_each_graph_runs_on_what_it_is_said_to_be_fed(opened):
    model, data = opened
    sessions = Runner.load(model, Runtime(threads=1)).sessions
    fed = model.driver.fed(lambda: sessions, data)
    assert fed.keys() == model.graphs.keys() and all(fed.values())
    assert all(sessions[part].run(batch) for part, batches in fed.items() for batch in batches)


def test_its_model_is_tuned_for_a_gate(example, tmp_path):
    _, path, data = example
    outputs = [tmp_path / (name + path.suffix) for name in ("plain", "tuned")]
    plain = quantcli.calibrate(path, data, outputs[0], effort="fast").report
    gates = {"min_sqnr_db": plain.drift.outputs[0].sqnr_db + 6}
    tuned = quantcli.calibrate(
        path, data, outputs[1], effort="fast", gates=gates, tune={"enabled": True}
    )
    assert tuned.passed and tuned.report.size_ratio < 0.9
