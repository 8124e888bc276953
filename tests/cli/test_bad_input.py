"""Whatever `calibrate` is given, it works or says what is wrong. Models: tests/graph."""

import io
import shutil
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from quantcli import Report, load_config
from tests.cli.calls import FAST, OUTPUT, calibrate
from tests.nets import run, sqnr_db

pytestmark = pytest.mark.usefixtures("here")

SETTINGS = {
    "bits": [4, 16, {"weights": 4}, {"activations": 4}, {"activations": "float"}],
    "threshold": [1e-30, 0.5, 1e30],
    "observer": ["avg", "entropy", "mse", {"name": "pact", "steps": 1}],
    "activation_dtype": ["int8", "auto"],
    "activation_scales": ["dynamic"],
    "granularity": ["tensor"],
    "block_size": [16],
    "mode": ["full"],
    "effort": ["fast"],
    "target": ["symmetric", "ort-vnni"],
    "quantize_op_types": ["Conv", "Relu", ["Gemm", "Gather"]],
    "exclude": ["*", "/conv*", "["],
    "overrides": [{"match": "/conv*", "bits": 16}, {"match": "*", "threshold": 1}],
    "methods": [{"rounding": True}, {"outliers": True, "equalisation": False}],
    "tune": [{"enabled": True, "time_limit": 1e-9}],
    "holdout": [0, 0.999],
    "max_samples": [1, 9],
    "seed": [10**30],
    "data": [{"batch_size": 3}, {"labels": "model.onnx"}],
    "gates": [{"min_sqnr_db": 1e308}, {"outputs": {"logits": {}}}, {"baseline": "calib"}],
}
# Whether a setting shows in a quantized layer, or in the rest of the report.
EFFECTS = {
    "bits": lambda bits, x, _: (
        x.weight.dtype.endswith(f"int{bits.weights}")
        and (x.input is None or x.input.dtype.endswith(f"int{bits.activations}"))
    ),
    "threshold": lambda limit, x, _: limit is None or x.input.high <= limit + x.input.scale + 1e-12,
    "observer": lambda observer, x, _: x.input is None or x.input.observer == observer.name,
    "activation_dtype": lambda dtype, x, _: dtype != "int8" or x.input.dtype.startswith("int"),
    "activation_scales": lambda scales, x, _: scales == "static" or x.input is None,
    "granularity": lambda each, x, _: each != "tensor" or x.weight.scale_min == x.weight.scale_max,
    "mode": lambda mode, x, report: (
        mode != "full"
        or x.op_type != "Gemm"
        or "Flatten" in [left.op_type for left in report.calibration.left_in_float]
        or x.input.scale in [y.output.scale for y in report.calibration.layers if y.output]
        or bool(report.calibration.activations)
    ),
    "target": lambda target, x, _: target != "symmetric" or not (x.input and x.input.zero_point),
    "quantize_op_types": lambda types, x, _: types is None or x.op_type in types,
    "exclude": lambda patterns, x, _: not any(fnmatch(x.name, pattern) for pattern in patterns),
    "overrides": lambda overrides, x, _: all(
        x.weight.dtype == "int16" if each.bits else x.input is None or x.input.high < 1.2
        for each in overrides
        if fnmatch(x.name, each.match)
    ),
    "methods": lambda methods, x, _: (
        (not methods.rounding or "rounding" in x.methods)
        and (methods.equalisation is not False or "equalisation" not in x.methods)
    ),
    "max_samples": lambda most, _, report: report.calibration.samples <= (most or 64),
}
REFUSED = {
    ("quantize_op_types", "Relu"): "nothing to quantize",
    ("exclude", "*"): "nothing to quantize",
    ("exclude", "["): "fits no layer",
    ("max_samples", "1"): "a single sample",
}
JUNK = st.sampled_from([None, -1, 0, 2.5, True, "", "x", [], [[]], {"x": 1}])


def check(*flags, config=None):
    shutil.rmtree("out", ignore_errors=True)
    result = calibrate("-q", *flags, config=config)
    assert result.exit_code in (0, 1, 2), result.stderr
    assert OUTPUT.exists() == (result.exit_code == 0)
    if result.exit_code == 2:
        assert result.stderr.startswith("Error: ") and len(result.stderr.splitlines()) == 1
    return result


@settings(max_examples=40)
@given(st.data())
def test_any_mix_of_settings(data):
    keys = data.draw(st.lists(st.sampled_from(list(SETTINGS)), min_size=1, max_size=4))
    config = {key: data.draw(st.sampled_from(SETTINGS[key])) for key in keys}
    if data.draw(st.integers(0, 3)) == 3:
        config[keys[0]] = data.draw(JUNK)
    text = yaml.safe_dump({"effort": "fast"} | config)
    if check("--eval-data", "eval", "--report", "r.json", config=text).exit_code == 0:
        check_result(load_config("c.yaml"), Report.model_validate_json(Path("r.json").read_text()))


@pytest.mark.parametrize(("key", "value"), [(k, x) for k in EFFECTS for x in SETTINGS[k]], ids=str)
def test_each_setting_alone_is_taken_and_shows(key, value):
    """Only a setting that leaves nothing to do, or fits no layer, may be refused."""
    text = yaml.safe_dump({"effort": "fast", key: value})
    result = calibrate("--eval-data", "eval", "--report", "r.json", "--keep-failed", config=text)
    if refusal := REFUSED.get((key, str(value))):
        assert result.exit_code == 2 and refusal in result.stderr
        return
    assert result.exit_code in (0, 1), result.stderr
    check_result(load_config("c.yaml"), Report.model_validate_json(Path("r.json").read_text()))


def check_result(config, report):
    """The report's figure is the file's, the file is as good as it can be, and each key shows."""
    feeds = [dict(np.load(file)) for file in sorted(Path("eval").iterdir())]
    want, got = ([x["logits"] for x in run(m, feeds, True)] for m in (Path("model.onnx"), OUTPUT))
    assert report.drift.outputs[0].sqnr_db == pytest.approx(sqnr_db(want, got), abs=0.1)
    harmful = (
        config.threshold or config.overrides or config.max_samples or config.target == "ort-vnni"
    )
    if not harmful:
        assert sqnr_db(want, got) > (6 if 4 in dict(config.bits).values() else 20)
    for key in config.model_fields_set & EFFECTS.keys():
        for layer in (x for x in report.calibration.layers if not overridden(config, x, key)):
            assert EFFECTS[key](getattr(config, key), layer, report), (key, layer.name)


def overridden(config, layer, key):
    return any(fnmatch(layer.name, x.match) and getattr(x, key, None) for x in config.overrides)


@settings(max_examples=40)
@given(st.data())
def test_any_array(data):
    fitting = st.tuples(st.integers(0, 3), st.just(4), st.just(8), st.just(8))
    shape = data.draw(fitting | fitting | arrays.array_shapes(min_dims=0, max_dims=5, min_side=0))
    dtype = data.draw(st.just("f4") | arrays.scalar_dtypes() | arrays.unicode_string_dtypes())
    content = {"x": data.draw(arrays.arrays(dtype, shape))}
    if data.draw(st.booleans()):
        content["label"] = data.draw(arrays.arrays(arrays.scalar_dtypes(), shape[:1]))
    np.savez("any.npz", **content)
    check(*FAST, data.draw(st.sampled_from(["--data", "--eval-data"])), "any.npz")


@settings(max_examples=40)
@given(st.data())
def test_a_damaged_file_of_arrays(data):
    stream, x = io.BytesIO(), np.load("calib/000.npz")["x"][:2]
    name = data.draw(st.sampled_from(["x.npy", "x.npz"]))
    np.save(stream, x) if name == "x.npy" else np.savez_compressed(stream, x=x)
    content = bytearray(stream.getvalue())
    position = data.draw(st.integers(-100, 200))  # the headers are at the two ends
    content[position] = data.draw(st.integers(0, 255))
    Path(name).write_bytes(content[: data.draw(st.sampled_from([None, None, position]))])
    check(*FAST, "--data", name)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"x": np.full((2, 4, 8, 8), np.nan)}, ["bad.npz", "'x'", "NaN"]),
        ({"x": np.zeros((2, 3, 8, 8))}, ["bad.npz", "'x'", "shape"]),
        ({"a": np.zeros(1), "b": np.zeros(1)}, ["bad.npz", "'x'"]),
        ({"x": np.array([{}])}, ["bad.npz", "pickled"]),
    ],
)
def test_bad_data_is_named_by_file_and_input(content, words):
    np.savez("calib/bad.npz", **content)
    result = check(*FAST)
    assert result.exit_code == 2 and all(word in result.stderr for word in words), result.stderr


def test_a_missing_truncated_foreign_or_quantized_model():
    assert check(*FAST).exit_code == 0
    model = Path("model.onnx")
    contents = {
        "quantized already": OUTPUT.read_bytes(),
        "cut short": model.read_bytes()[:999],
        "not an ONNX model": b"hello",
    }
    for words, content in contents.items():
        model.write_bytes(content)
        assert words in check().stderr
    model.unlink()
    assert "No such file" in check().stderr
