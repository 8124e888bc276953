"""What every task in the registry has to do, given models of its kind in tests/tasks.py."""

import numpy as np
import onnx
import pytest

import quantcli
from quantcli import registry
from quantcli.data.companions import Companions
from quantcli.evaluate.loss import Loss
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.stated import Stated
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import load
from tests.nets import run
from tests.tasks import EXAMPLES

# `generation` takes a folder, and is tested in tests/api/test_generation.py.
NAMES = [name for name in registry.TASKS if name != "generation"]


@pytest.fixture(params=[(k, i) for k in NAMES for i in range(len(EXAMPLES[k]))], ids=str)
def example(request):
    name, index = request.param
    return name, EXAMPLES[name][index]()


def disturbed(net, level):
    """The model with noise on its weights."""
    model, rng = net.proto(), np.random.default_rng(0)
    layers = (node for node in model.graph.node if node.op_type in ("Conv", "MatMul"))
    weights = {node.input[1] for node in layers}
    for tensor in (x for x in model.graph.initializer if x.name in weights):
        x = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = (x + rng.normal(0, level * x.std(), x.shape)).astype("f4").tobytes()
    return model


def data_for(net, folder):
    return net.batches(16) if net.sizes["batch"] == [1] else folder / "calib"


def test_its_loss_is_zero_for_the_original_and_grows_with_the_noise(example, tmp_path):
    (name, net), (feeds,) = example, example[1].batches(1)
    batch, (want,) = Batch(feeds, net.sizes["batch"][0], "batch"), run(net.proto(), [feeds])
    stated = Stated(Companions(load(net.save(tmp_path))))
    task = recognise(Evidence(net.ir(), batch, want, stated))
    assert task.name == name and task.reason
    loss = Loss(task, [(want, batch)])
    losses = [loss(want, run(disturbed(net, x), [feeds])[0], batch).sum(0) for x in (0, 0.01, 0.1)]
    assert losses[0][1] == 0 < losses[1][1] < losses[2][1]
    assert all(signal > 0 for signal, _ in losses)


def test_its_agreement_is_one_for_the_original_and_gates_a_ruined_model(example, tmp_path):
    name, net = example
    source, gates, data = net.save(tmp_path), {"min_agreement": 0.8}, data_for(net, tmp_path)
    onnx.save(disturbed(net, 1.5), tmp_path / "ruined.onnx")
    same, ruined = (
        quantcli.compare(source, other, data, gates=gates, task=task, show_samples=True).report
        for other, task in ((source, "auto"), (tmp_path / "ruined.onnx", name))
    )
    assert same.task.name == ruined.task.name == name
    assert not ruined.passed
    ungated = quantcli.compare(source, tmp_path / "ruined.onnx", tmp_path / "calib", task=name)
    assert ungated.report.alerts and not ungated.passed
    if name == "none":
        assert not same.passed and "--task" in same.gates[0].note
    else:
        assert same.passed and (same.task.agreement, same.task.changed, same.alerts) == (1, (), ())
        assert ruined.task.interval[0] <= ruined.task.agreement <= ruined.task.interval[1] < 0.9
        assert ruined.task.changed[0].before != ruined.task.changed[0].after


def test_it_is_quantized_without_an_alarm(example, tmp_path):
    name, net = example
    report = quantcli.calibrate(net.save(tmp_path), tmp_path / "calib", tmp_path / "q.onnx").report
    assert report.task.name == name
    # A toy's weights may be too few to pay for their scales.
    assert {gate.measure for gate in report.gates if not gate.passed} <= {"size_ratio"}
