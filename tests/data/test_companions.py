"""What is read from beside the model."""

import json

import onnx
import pytest
from PIL import Image

import quantcli
from quantcli.config.data import Data
from quantcli.config.resolve import resolve
from quantcli.data.fingerprint import fingerprint_source
from quantcli.data.open import open_for
from quantcli.runtime.session import load
from quantcli.system.errors import DataError, ModelError
from tests.data.specs import labels_in
from tests.nets import Net


def beside(source, name, content):
    source.with_name(name).write_text(content if isinstance(content, str) else json.dumps(content))


def opened(source, data, **settings):
    return open_for(load(source), data, resolve({"data": settings}, "calibrate"))


@pytest.fixture
def vision(tmp_path):
    net = Net("vision")
    net.sizes |= {"h": [8], "w": [8]}
    x = net.conv(net.input("x", ["batch", 3, "h", "w"]), 3, 4)
    net.output(net.dense(net.op("Flatten", x), 256, 3))
    for name, colour in (("cat", (255, 0, 51)), ("Big_Dog", (0, 255, 51))):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (40, 20), colour).save(tmp_path / "photos" / name / f"{name}.png")
    return net.save(tmp_path)


@pytest.mark.parametrize(
    ("saved", "shape"),
    [
        ({"size": 16}, (16, 16)),
        ({"size": {"height": 8, "width": 12}}, (8, 12)),
        ({"size": {"shortest_edge": 10}}, (10, 20)),
        ({"size": {"shortest_edge": 10}, "crop_size": {"height": 8, "width": 8}}, (8, 8)),
        ({"size": 14, "crop_pct": 0.875}, (14, 14)),
    ],
)
def test_pictures_follow_the_preprocessors_file(vision, tmp_path, saved, shape):
    beside(
        vision,
        "preprocessor_config.json",
        saved | {"image_mean": [0.5] * 3, "image_std": [0.25] * 3},
    )
    batches = opened(vision, tmp_path / "photos/cat")
    assert batches[0].feeds["x"].shape == (1, 3, *shape)
    assert batches[0].feeds["x"][0, :, 0, 0] == pytest.approx([2, -2, -1.2], abs=1e-5)
    assert "preprocessor_config.json" in batches.remarks[0] and not batches.notes
    assert opened(vision, tmp_path / "photos/cat", image={"std": 1})[0].feeds["x"].max() == 1


@pytest.mark.parametrize("content", ["", "[1]", '{"size": "big"}', '{"size": {"longest": 3}}'])
def test_a_damaged_preprocessors_file_is_named(vision, tmp_path, content):
    beside(vision, "preprocessor_config.json", content)
    with pytest.raises(DataError, match=r"preprocessor_config\.json"):
        opened(vision, tmp_path / "photos")


def test_a_letterbox_pads_with_grey_to_the_size_in_the_metadata(vision, tmp_path):
    with pytest.raises(DataError, match=r"Set `data\.image\.resize`"):
        opened(vision, tmp_path / "photos/cat", image="yolo")
    model = onnx.load(vision)
    onnx.helper.set_model_props(model, {"imgsz": "[8, 8]"})
    onnx.save(model, vision)
    red = opened(vision, tmp_path / "photos/cat", image="yolo")[0].feeds["x"][0, 0, :, 3]
    assert red * 255 == pytest.approx([114, 114, 255, 255, 255, 255, 114, 114])


def test_a_size_that_the_model_cannot_take_says_what_to_set(vision, tmp_path):
    unsized = {"data": {"image": {"scale": 1}}}
    with pytest.raises(ModelError, match=r"Set `data\.image\.resize`"):
        quantcli.calibrate(vision, tmp_path / "photos", tmp_path / "o.onnx", config=unsized)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"id2label": {"0": "cat", "1": "bird", "2": "big dog, hound"}}),
        ("labels.txt", "cat\r\nbird\r\nbig dog\r\n"),
    ],
)
def test_classes_may_be_named(vision, tmp_path, name, content):
    beside(vision, name, content)
    batches = opened(vision, tmp_path / "photos", image="imagenet")
    assert labels_in(batches) == [2, 0] and not batches.notes
    (tmp_path / "photos/labels.csv").write_text("file,label\ncat.png,Bird\nBig_Dog.png,0\n")
    assert labels_in(opened(vision, tmp_path / "photos", image="imagenet")) == [0, 1]
    (tmp_path / "photos/labels.csv").write_text("file,label\ncat.png,birb\nBig_Dog.png,0\n")
    with pytest.raises(DataError, match=r"labels\.csv:2.*Did you mean 'bird'"):
        opened(vision, tmp_path / "photos", image="imagenet")


@pytest.fixture
def language(tmp_path):
    net = Net("language")
    net.output(net.op("Gather", net.random(64, 16), net.tokens(4, "input_ids")))
    source, vocabulary = net.save(tmp_path), {"?": 0, "good": 1, "film": 2, "</s>": 3}
    model = {"type": "WordLevel", "unk_token": "?", "vocab": vocabulary}
    beside(
        source,
        "tokenizer.json",
        {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model},
    )
    (tmp_path / "text").mkdir()
    return source


def test_the_tokenizer_beside_the_model_pads_on_its_own_side(language, tmp_path):
    (text := tmp_path / "text/a.txt").write_text("good film\n")
    before = fingerprint_source(text, Data(), language)
    beside(
        language,
        "tokenizer_config.json",
        {"padding_side": "left", "eos_token": {"content": "</s>"}},
    )
    batches = opened(language, text)
    assert batches[0].feeds["input_ids"].tolist() == [[3] * 10 + [1, 2]]
    assert "padded on the left" in batches.remarks[0]
    assert fingerprint_source(text, Data(), language) != before
    moved = language.with_name("tokenizer.json").rename(tmp_path / "other.json")
    report = quantcli.quant_embedding(
        language, tmp_path / "o.onnx", data=text, tokenizer=moved
    ).report
    assert "other.json" in report.preprocessing[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines(language, tmp_path, encoding):
    lines = '{"Text": "good", "label": 1, "id": 7}\r\n\r\n{"sentence": "film good", "label": "0"}'
    (tmp_path / "text/a.jsonl").write_bytes(lines.encode(encoding))
    batches = opened(language, tmp_path / "text")
    assert batches[0].feeds["input_ids"][:, :2].tolist() == [[1, 0], [2, 1]]
    assert labels_in(batches) == [1, 0]


@pytest.mark.parametrize("line", ['{"text": "cut', '{"body": "a"}', '{"text": 3}', "[" * 9999, "7"])
def test_a_damaged_json_line_is_named(language, tmp_path, line):
    (tmp_path / "text/a.jsonl").write_text(f'"good"\n{line}\n')
    with pytest.raises(DataError, match=r"a\.jsonl:2: "):
        opened(language, tmp_path / "text")
