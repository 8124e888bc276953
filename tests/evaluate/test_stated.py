"""A model's own files decide its task, and how that is measured."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantcli
from tests import tasks
from tests.nets import Net


def passing_on(shape, output, factor=1.0, offset=0.0):
    net = Net()
    scaled = net.op("Mul", net.input("x", ["batch", *shape]), net.const(np.float32(factor)))
    return tasks.finished(net, net.op("Add", scaled, net.const(np.float32(offset)), out=output))


def task_of(tmp_path, x, output, files=None, metadata=None, **changes):
    """Of a model that passes `x` on, against one with the `changes`."""
    for name, own in (("a", {}), ("b", changes)):
        model = passing_on(x.shape[1:], output, **own).proto()
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / f"{name}.onnx")
    for name, content in (files or {}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return quantcli.compare(tmp_path / "a.onnx", tmp_path / "b.onnx", x.astype("f4")).report


@pytest.mark.parametrize(
    ("config", "width", "name", "measure"),
    [
        ({}, 1, "ranking", "of pairs in the same order"),
        ({}, 3, "classification", "same top-1"),
        ({"problem_type": "multi_label_classification"}, 3, "classification", "same labels"),
        ({"problem_type": "regression"}, 3, "none", None),
    ],
)
def test_a_config_tells_heads_of_one_shape_apart(tmp_path, config, width, name, measure):
    files = {"config.json": {"architectures": ["BertForSequenceClassification"], **config}}
    task = task_of(
        tmp_path, np.random.default_rng(0).normal(size=(32, width)), "logits", files
    ).task
    assert (task.name, task.measure) == (name, measure)
    assert name == "none" or "config.json" in task.reason


@pytest.mark.parametrize("config", ["// no JSON", [1], {"architectures": ["BertForMaskedLM"]}])
def test_a_config_that_is_not_about_this_graph_states_nothing(tmp_path, config):
    x = np.random.default_rng(0).normal(size=(16, 4, 16))
    assert (
        task_of(tmp_path, x, "last_hidden_state", {"config.json": config}).task.name == "embedding"
    )


def test_the_blank_is_the_pad_token(tmp_path):
    """The second frame is the end of a 1 to one model, and a blank to the other."""
    x = np.tile(np.eye(5)[[1, 1, 2, 3, 3]], (16, 1, 1))
    x[:, 1, 3] = 0.9
    x += np.random.default_rng(0).normal(0, 0.01, x.shape)
    files = {"config.json": {"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": 3}}
    task = task_of(tmp_path, x, "logits", files, offset=0.2 * np.eye(5)[3]).task
    assert (task.name, task.agreement) == ("ctc", 1) and "pad_token_id" in task.sources[0]


@pytest.mark.parametrize(
    ("pooling", "passes"),
    [
        ({"pooling_mode_cls_token": True}, False),
        ({"pooling_mode": "cls"}, False),
        ({"pooling_mode_lasttoken": True}, True),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, True),
    ],
)
def test_vectors_are_pooled_as_the_modules_say(tmp_path, pooling, passes):
    rng, factor = np.random.default_rng(0), np.ones((64, 32))
    factor[0, ::2] = -1
    modules = [{"path": ""}, {"path": "pool", "type": "sentence_transformers.models.Pooling"}]
    files = {"modules.json": modules, "pool/config.json": pooling}
    x = rng.normal(size=(32, 1, 32)) + rng.normal(0, 0.5, (32, 64, 32))
    report = task_of(tmp_path, x, "last_hidden_state", files, factor=factor)
    assert report.passed == passes and "pool/config.json" in report.task.sources[0]


@pytest.mark.parametrize(
    ("task", "column", "change", "agreement", "passes"),
    [
        ("obb", 0, 0.01, 1, True),
        ("obb", 6, 0.5, 1, False),
        ("segment", 5, 1, 0, False),
        ("pose", 6, 0.5, 1, False),
    ],
)
def test_picked_rows_have_ultralytics_layout(tmp_path, task, column, change, agreement, passes):
    rng, rows = np.random.default_rng(0), np.zeros((16, 20, 7))
    rows[..., :2] = 100 * np.arange(20)[:, None] + rng.uniform(0, 9, (16, 20, 2))
    rows[..., 2:4] = 30 if task == "obb" else rows[..., :2] + 30
    rows[..., 4], rows[..., 5] = np.linspace(0.9, 0, 20), rng.integers(0, 3, (16, 20))
    rows[..., 6] = rng.uniform(0, 1, (16, 20))
    metadata = {"task": task, "end2end": "True", "names": "{0: 'a', 1: 'b', 2: 'c', 3: 'd'}"}
    report = task_of(tmp_path, rows, "output0", None, metadata, offset=change * np.eye(7)[column])
    assert (report.task.agreement, report.passed) == (agreement, passes)
    assert "metadata" in report.task.reason


def test_a_run_on_arrays_does_not_import_transformers(tmp_path):
    tasks.reranker().save(tmp_path)
    code = (
        "import sys, quantcli\n"
        "report = quantcli.compare('model.onnx', 'model.onnx', 'calib').report\n"
        "assert report.task.name == 'ranking'\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
