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


def processor(kind, **settings):
    usual = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    return {"image_processor_type": f"{kind}ImageProcessor", **usual, **settings}


SMALL = {"height": 8, "width": 12}
CAT = [2, -2, -1.2]


@pytest.mark.parametrize(
    ("saved", "shape", "pixel"),
    [
        (processor("ViT", size=16), (16, 16), CAT),
        (processor("CLIP", size={"shortest_edge": 10}, crop_size=8), (8, 8), CAT),
        (processor("ConvNext", size=14, crop_pct=0.875), (14, 14), CAT),
        (processor("Detr", size={"shortest_edge": 10, "longest_edge": 12}), (6, 12), CAT),
        (processor("EfficientNet", size=SMALL, include_top=True), (8, 12), [8, -8, -4.8]),
        (
            {"feature_extractor_type": "MobileViTFeatureExtractor", "crop_size": 8},
            (8, 8),
            [0.2, 0, 1],
        ),
    ],
)
def test_pictures_follow_the_preprocessors_file(vision, tmp_path, saved, shape, pixel):
    beside(vision, "preprocessor_config.json", saved)
    batches = opened(vision, tmp_path / "photos/cat")
    assert batches[0].feeds["x"].shape == (1, 3, *shape)
    assert batches[0].feeds["x"][0, :, 0, 0] == pytest.approx(pixel, abs=1e-5)
    assert "preprocessor_config.json" in batches.remarks[0] and not batches.notes


@pytest.mark.parametrize(
    ("own", "shape", "pixel"),
    [
        ({"std": 1}, (8, 12), [1, 0, 0.2]),
        ({"scale": 1}, (8, 12), [255, 0, 51]),
        ({"resize": [4, 6]}, (4, 6), [8, -8, -4.8]),
        ({"channel_order": "bgr"}, (8, 12), [-4.8, -8, 8]),
        ({"preset": "yolo", "resize": [10, 20]}, (10, 20), [1, 0, 0.2]),
    ],
)
def test_the_users_keys_win(vision, tmp_path, own, shape, pixel):
    saved = processor("EfficientNet", size=SMALL, include_top=True)
    beside(vision, "processor_config.json", {"image_processor": saved})
    (fed,) = opened(vision, tmp_path / "photos/cat", image=own)[0].feeds["x"]
    assert fed.shape == (3, *shape) and fed[:, 0, 0] == pytest.approx(pixel, abs=1e-4)


def test_the_models_type_stands_in_for_the_processors_class(vision, tmp_path):
    beside(vision, "preprocessor_config.json", {"size": 16})
    beside(vision, "config.json", {"model_type": "vit"})
    assert opened(vision, tmp_path / "photos/cat")[0].feeds["x"].shape == (1, 3, 16, 16)


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"size": 16}', processor("ViT", size="big"), processor("Unknown")]
)
def test_a_processor_that_cannot_be_run_is_named(vision, tmp_path, content):
    beside(vision, "preprocessor_config.json", content)
    with pytest.raises(DataError, match=r"preprocessor_config\.json"):
        opened(vision, tmp_path / "photos")


def test_code_beside_the_model_is_never_run(vision, tmp_path):
    beside(vision, "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    saved = processor("Own", auto_map={"AutoImageProcessor": "own.OwnImageProcessor"})
    beside(vision, "preprocessor_config.json", saved)
    with pytest.raises(DataError, match="both `resize` and `scale`"):
        opened(vision, tmp_path / "photos")
    batches = opened(vision, tmp_path / "photos/cat", image={"resize": [4, 4], "scale": 1})
    assert "cannot be run" in batches.remarks[0] and not (tmp_path / "ran").exists()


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
        {"padding_side": "left", "eos_token": {"__type": "AddedToken", "content": "</s>"}},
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


def test_a_line_without_a_label_leaves_the_others_theirs(language, tmp_path):
    (tmp_path / "text/a.jsonl").write_text('{"text": "good", "label": 1}\n{"text": "film"}')
    batches = opened(language, tmp_path / "text")
    assert labels_in(batches) == [1, -1] and "a.jsonl:2" in batches.notes[0]


@pytest.mark.parametrize(
    "line", ['{"text": "cut', '{"body": "a"}', '{"text": 3}', "[" * 9999, "7", '{"messages": "hi"}']
)
def test_a_damaged_json_line_is_named(language, tmp_path, line):
    (tmp_path / "text/a.jsonl").write_text(f'"good"\n{line}\n')
    with pytest.raises(DataError, match=r"a\.jsonl:2: "):
        opened(language, tmp_path / "text")
