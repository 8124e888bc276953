"""The calibration cache saves runs of the model, and never changes a result."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

import quantcli
from quantcli.quantize.statistics import cache, collect
from tests.peers import small_classifier


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    small_classifier().save(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calibrate(monkeypatch):
    """Gives the model's bytes, the passes over the data, and what the report says of the cache."""
    passes, session = [], collect.Session
    monkeypatch.setattr(collect, "Session", lambda *a, **k: passes.append(1) or session(*a, **k))

    def calibrate(model="model.onnx", data="calib", **settings):
        passes.clear()
        settings = {"effort": "fast", "cache": "kept", "threads": 1} | settings
        result = quantcli.calibrate(model, data, "q.onnx", **settings)
        return result.output.read_bytes(), len(passes), result.report.calibration.cache

    return calibrate


def stored():
    return sorted(path for path in Path("kept").rglob("*") if path.is_file())


def test_nothing_is_kept_unless_asked(calibrate):
    assert calibrate(cache=None)[1:] == calibrate(cache=None)[1:] == (1, None)
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "calib", "eval", "q.onnx"}


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_another_observer_does_not_rerun_the_model(calibrate, effort):
    calibrate(effort=effort, bits=8)
    for observer in ("abs_max", "min_max", "avg", "percentile", "entropy", "mse"):
        content, passes, _ = calibrate(effort=effort, observer=observer)
        assert passes == 0, observer
        if effort == "fast" or observer == "mse":
            assert content == calibrate(effort=effort, observer=observer, cache=None)[0], observer


def test_statistics_that_an_earlier_run_did_not_need_are_added(calibrate):
    calibrate()
    content, _, _ = calibrate(observer="pact", cache=None)
    assert calibrate(observer="pact")[:2] == (content, 1)
    assert calibrate(observer="pact")[:2] == (content, 0)


def test_names_and_the_place_of_the_weights_do_not_count(calibrate):
    content, _, _ = calibrate()
    Path("elsewhere").mkdir()
    onnx.save(onnx.load("model.onnx"), "elsewhere/m.onnx", save_as_external_data=True)
    Path("calib").rename("elsewhere/data")
    Path("kept").rename("elsewhere/kept")
    assert calibrate("elsewhere/m.onnx", "elsewhere/data", cache="elsewhere/kept")[:2] == (
        content,
        0,
    )


def change_a_weight(monkeypatch):
    model = onnx.load("model.onnx")
    tensor = model.graph.initializer[0]
    values = to_array(tensor).copy()
    values.flat[0] += 1
    tensor.CopyFrom(from_array(values, tensor.name))
    onnx.save(model, "model.onnx")


def change_the_data(monkeypatch):
    for path in Path("calib").iterdir():
        np.savez(path, x=2 * np.load(path)["x"])


def change_the_format(monkeypatch):
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)


def change_the_code(monkeypatch):
    monkeypatch.setattr(cache, "code_hash", lambda: "another")


@pytest.mark.parametrize(
    "change", [change_a_weight, change_the_data, change_the_format, change_the_code]
)
def test_a_stale_cache_is_not_used(calibrate, change, monkeypatch):
    calibrate()
    change(monkeypatch)
    content, passes, told = calibrate()
    assert passes == 1 and told.reused == 0
    assert content == calibrate(cache=None)[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:400] + bytes([own[400] ^ 1]) + own[401:],
        lambda own, other: other,
    ],
    ids=["empty", "cut short", "one bit", "another's"],
)
def test_a_damaged_file_is_rebuilt(calibrate, damage):
    content, _, _ = calibrate()
    first, second, *_ = stored()
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    again, passes, told = calibrate()
    assert (again, passes) == (content, 1) and told.rebuilt == 1
    assert calibrate()[:2] == (content, 0)


def test_a_cache_among_the_data_is_not_taken_for_samples(calibrate):
    content, _, _ = calibrate(cache="calib/kept")
    assert calibrate(cache="calib/kept")[:2] == (content, 0)
