"""An exporter's folder in, and a folder out."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantcli
from quantcli.graph import save, storage
from quantcli.system.errors import ConfigError, DataError, InputError, ModelError
from tests.nets import Net, describe

WORDS = [f"w{number}" for number in range(300)]


@pytest.fixture
def folder(tmp_path):
    """A decoder as onnxruntime-genai writes it, with the size of a head left open."""
    net, folder = Net("decoder"), tmp_path / "model"
    net.sizes |= {"tokens": [12], "past": [0], "kv_cache_dim": [32]}
    ids = net.input("input_ids", ["batch", "tokens"], dtype="i8")
    past = net.input("past_key_values.0.key", ["batch", 1, "past", "kv_cache_dim"])
    x = net.op("Gather", net.random(300, 32), ids)
    keys = net.op("Unsqueeze", net.project(x, 32, 32), net.const([1]))
    net.op("Concat", past, keys, axis=2, out="present.0.key")
    net.op("MatMul", net.op("Tanh", net.project(x, 32, 32)), net.random(32, 300), out="logits")
    net.graph.output.append(describe("logits", ["batch", "tokens", 300]))
    net.graph.output.append(describe("present.0.key", ["batch", 1, "total", "kv_cache_dim"]))
    folder.mkdir()
    onnx.save(net.model, folder / "model.onnx", save_as_external_data=True, location="weights")
    model = {"type": "WordLevel", "unk_token": "w0", "vocab": {w: i for i, w in enumerate(WORDS)}}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "genai_config.json").write_text('{"model": {"decoder": {"head_size": 32}}}')
    (folder / "model.safetensors").write_text("the float weights")
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS, 16 * 512)))
    return folder


def calibrate(folder, name="small", **settings):
    text, output = folder.parent / "text.txt", folder.parent / name
    return quantcli.calibrate(folder, text, output, effort="fast", **settings)


def test_the_result_keeps_the_names_and_configs_and_long_text_is_cut_into_windows(folder):
    for _ in range(2):  # an earlier result is replaced
        result = calibrate(folder)
    small, report = folder.with_name("small"), result.report
    assert result.output == small / "model.onnx"
    assert sorted(x.name for x in small.iterdir()) == [
        ".quantcli.json",
        "genai_config.json",
        "model.onnx",
        "tokenizer.json",
    ]
    assert (report.calibration.samples, report.drift.samples) == (14, 2)
    assert report.task.name == "language-model" and report.task.kl < 0.01
    assert quantcli.compare(folder, small, folder.parent / "text.txt").report.size_ratio < 0.5
    assert sorted(x.name for x in folder.parent.iterdir()) == ["model", "small", "text.txt"]


def test_a_failed_gate_leaves_no_folder_and_an_earlier_one_whole(folder):
    assert not calibrate(folder, gates={"max_kl": 0}).passed
    assert not folder.with_name("small").exists()
    before = calibrate(folder).output.read_bytes()
    assert calibrate(folder, gates={"max_kl": 0}, bits=16).output is None
    assert (folder.with_name("small") / "model.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model", "is an input"),
        ("model/int8", "inside the model's folder"),
        ("mine", "no record of writing it"),
        ("mine/tokenizer.json", "is a file"),
    ],
)
def test_nothing_else_is_replaced(folder, name, message):
    folder.with_name("mine").mkdir()
    (notes := folder.with_name("mine") / "tokenizer.json").write_text("mine")
    with pytest.raises(InputError, match=message):
        calibrate(folder, name)
    assert notes.read_text() == "mine"


def test_it_asks_which_graph_is_meant(folder):
    (folder / "other.onnx").write_bytes(b"")
    with pytest.raises(ModelError, match=r"model\.onnx, other\.onnx\. Name .* --graph"):
        calibrate(folder)
    (folder / "other.onnx_data").write_bytes(b"")
    written = calibrate(folder, graphs="model").output
    assert [x.name for x in written.parent.glob("*.onnx*")] == ["model.onnx"]
    with pytest.raises(ConfigError, match=r"Did you mean 'model\.onnx'"):
        calibrate(folder, graphs="modle.onnx")


def test_an_open_head_size_needs_a_config(folder):
    (folder / "genai_config.json").unlink()
    with pytest.raises(DataError, match="size of a head"):
        calibrate(folder)


def test_four_bit_activations_point_to_weight_only(folder):
    assert "add --weight-only" in " ".join(calibrate(folder, "a.onnx", bits=4).report.warnings)


def test_a_path_through_a_missing_folder_deletes_nothing(folder):
    (work := folder.with_name("work")).mkdir()
    (work / "thesis.txt").write_text("mine")
    assert calibrate(folder, "build/../work").output == work / "model.onnx"
    assert (work / "thesis.txt").read_text() == "mine" and not folder.with_name("build").exists()


def test_the_current_folder_can_take_the_result(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for _ in range(2):
        assert quantcli.calibrate("model", "text.txt", ".", effort="fast").passed
    assert {"model", "text.txt", "model.onnx"} < {x.name for x in Path().iterdir()}


def test_only_what_loaders_need_is_copied_and_the_rest_is_listed(folder):
    needed = ["1_Pooling/config.json", "model.onnx.json", "modules.json"]
    for name in (*needed, "prod.env", "calib.txt", "data/a.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    (folder / "2_Normalize").mkdir()
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Normalize")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (small := folder.with_name("small")).mkdir()
    record = calibrate(folder).report.folder
    assert (small / "2_Normalize").is_dir()
    assert set(record.copied) == {*needed, "genai_config.json", "tokenizer.json"}
    written = {x.relative_to(small).as_posix() for x in small.rglob("*") if x.is_file()}
    assert written == {*record.copied, "model.onnx", ".quantcli.json"}
    left_out = [x.name for x in record.left_out]
    assert left_out == ["calib.txt", "data/", "model.safetensors", "prod.env"]


def test_external_data_has_the_name_that_loaders_ask_for(folder, monkeypatch):
    monkeypatch.setattr(save, "EXTERNAL_FROM_BYTES", 0)
    monkeypatch.setattr(storage, "STORED_FROM_BYTES", 1024)
    (folder / "config.json").write_text('{"transformers.js_config": {}}')
    for bits in (8, 16):
        small = calibrate(folder, bits={"weights": bits}).output.parent
    assert sorted(x.name for x in small.glob("model*")) == ["model.onnx", "model.onnx_data"]
    stated = json.loads((small / "config.json").read_text())["transformers.js_config"]
    assert stated == {"use_external_data_format": {"model.onnx": 1}}
    assert quantcli.compare(folder, small, folder.parent / "text.txt").passed
