import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from quantcli.config.data import Data
from quantcli.data.open import notes_of, open_data
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError
from tests.data.specs import labels_in, opened, spec

RGB = spec("x", "batch", 3, 4, 4)
LENET = Path(__file__).parents[2] / "sample_models" / "lenet"


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), "u1"))


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(4, 4).save(folder / name, "PNG")
    return folder


def test_the_imagenet_preset_is_the_usual_recipe(tmp_path):
    noise(300, 400).save(tmp_path / "a.png")
    (batch,) = opened(tmp_path, spec("x", "batch", 3, 224, 224), image="imagenet")
    pixels = np.asarray(noise(300, 400).resize((341, 256), Image.BILINEAR))[16:240, 58:282]
    want = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(batch.feeds["x"][0], want.transpose(2, 0, 1), atol=1e-5)


def test_pictures_give_the_same_feeds_as_the_arrays_they_came_from():
    (batch,) = opened(LENET / "images", spec("image", "batch", 1, 28, 28))
    rows = [
        int(p.stem) for p in sorted(LENET.glob("images/*/*"), key=lambda p: (p.parent, int(p.stem)))
    ]
    with np.load(LENET / "calib.npz") as arrays:
        np.testing.assert_array_equal(batch.feeds["image"], arrays["image"][rows])
        np.testing.assert_array_equal(batch.labels, arrays["label"][rows])


def test_layout_order_and_integer_pixels(tmp_path):
    Image.new("RGB", (9, 7), (10, 20, 30)).save(tmp_path / "a.PNG")
    (batch,) = opened(tmp_path, spec("x", 1, 4, 5, 3, dtype="u1"), image={"channel_order": "BGR"})
    assert batch.feeds["x"].shape == (1, 4, 5, 3) and batch.feeds["x"][0, 0, 0].tolist() == [
        30,
        20,
        10,
    ]


@pytest.mark.parametrize(
    ("model", "image", "fed"),
    [
        (("batch", 3, "h", "w"), {}, (1, 3, 10, 20)),
        (("batch", 3, 5, "w"), {}, (1, 3, 5, 10)),
        (("batch", 3, "h", "w"), {"resize": 4}, (1, 3, 4, 8)),
        (("batch", 3, "h", "w"), {"resize": [6, 2]}, (1, 3, 6, 2)),
        (("batch", 3, "h", "w"), {"crop": [6, 2]}, (1, 3, 6, 2)),
        (("batch", 3, 4, 4), {"resize": 5}, (1, 3, 4, 4)),
        ((3, 4, 4), {}, (3, 4, 4)),
        ((2, 1, 4, 4), {}, (2, 1, 4, 4)),
    ],
)
def test_sizes_follow_the_config_and_the_model(tmp_path, model, image, fed):
    noise(10, 20).save(tmp_path / "a.png")
    assert opened(tmp_path, spec("x", *model), image=image)[0].feeds["x"].shape == fed


@pytest.mark.parametrize(
    ("mode", "colour", "suffix"),
    [
        ("L", 102, "png"),
        ("LA", (102, 9), "png"),
        ("RGBA", (102, 102, 102, 9), "png"),
        ("CMYK", (153, 153, 153, 0), "jpg"),
        ("I;16", 102 * 257, "png"),
    ],
)
def test_every_colour_mode_gives_the_same_grey(tmp_path, mode, colour, suffix):
    Image.new(mode, (4, 4), colour).save(tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(opened(tmp_path, RGB)[0].feeds["x"], 0.4, atol=0.005)


def test_exif_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(4, 4).save(tmp_path / "a.png")
    noise(4, 4).rotate(90).save(tmp_path / "b.png", exif=exif)
    upright, turned = opened(tmp_path, RGB)[0].feeds["x"]
    np.testing.assert_array_equal(upright, turned)


@pytest.mark.parametrize(
    ("image", "words"),
    [({"crop": 9}, "smaller than the crop"), ({"mean": [1, 2]}, "means"), ({"crop": 2}, "shape")],
)
def test_settings_that_cannot_work_are_explained(tmp_path, image, words):
    with pytest.raises(DataError, match=words):
        opened(pictures(tmp_path, "a.png"), RGB, image=image)


def test_an_outsized_picture_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("quantcli.data.pictures.MAX_PIXELS", 15)
    with pytest.raises(DataError, match=r"a\.png.*over 15 pixels"):
        opened(pictures(tmp_path, "a.png"), RGB)


@settings(max_examples=60)
@given(st.sampled_from(["png", "jpeg"]), st.floats(0, 1), st.binary(max_size=2))
def test_a_damaged_picture_is_read_or_refused(tmp_path_factory, kind, where, junk):
    file = io.BytesIO()
    noise(4, 4).save(file, kind)
    content = bytearray(file.getvalue())
    start = int(where * len(content))
    content[start : start + len(junk) if junk else None] = junk
    path = tmp_path_factory.getbasetemp() / f"damaged.{kind}"
    path.write_bytes(content)
    try:
        assert opened(path, RGB)[0].feeds["x"].shape == (1, 3, 4, 4)
    except DataError as error:
        assert path.name in str(error)


def test_class_folders_go_by_number_or_else_by_the_alphabet(tmp_path):
    assert labels_in(opened(pictures(tmp_path / "a", "10/a.png", "2/a.png"), RGB)) == [2, 10]
    (tmp_path / "b/cow").mkdir(parents=True)
    named = opened(pictures(tmp_path / "b", "dog/a.png", "cat/a.png"), RGB, image={"mean": 0})
    assert labels_in(named) == [0, 2] and "alphabetical" in notes_of(named)[0]


CLEAN = "file,label\ncafé 1.png,7\nb.png,3\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("Labels, 2024\n\n" + CLEAN.replace("\n", "\n,\n") + "Total,10\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}").encode(),
        '"café 1.png", 7.0\n"b.png", 3.000e+00'.encode(),
        "n,Class,note,id\n0,7,x,café 1\n1,3,y,b\n2,5,z,elsewhere".encode(),
        "path,y\nC:\\data\\set\\café 1.png,7\n./b.png,3".encode(),
    ],
    ids=range(10),
)
def test_a_label_csv_as_people_save_it(tmp_path, content):
    folder = pictures(tmp_path / "set", "café 1.png", "b.png")
    (folder / "labels.csv").write_bytes(content)
    assert labels_in(opened(folder, RGB)) == [3, 7]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("x/a.png,1", r"no row for .*y.a\.png"),
        ("a.png,1", "Give the whole path"),
        ("x/a.png,1\ny/a.png,cat", r"l\.csv:2: the label is not a class"),
        ("x/a.png,1\ny/a.png,1.000", "plain digits"),
        ("x/a.png,1\ny/a.png,1\nx/a.png,2", "lines 1, 3"),
        ("x/a.png,1,2\ny/a.png,1,2", "Head it `label`"),
        ("file,label", "holds no labels"),
    ],
)
def test_an_ambiguous_label_csv_is_refused(tmp_path, content, words):
    (tmp_path / "l.csv").write_text(content)
    with pytest.raises(DataError, match=words):
        opened(pictures(tmp_path, "x/a.png", "y/a.png"), RGB, labels=tmp_path / "l.csv")


def test_a_csv_labels_a_set_in_one_file_row_by_row(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 3, 4, 4)))
    (tmp_path / "l.csv").write_text("label\n4\n2\n")
    assert labels_in(opened(tmp_path / "x.npy", RGB, labels=tmp_path / "l.csv")) == [4, 2]
    (tmp_path / "l.csv").write_text("4\n2\n1\n")
    batches = opened(tmp_path / "x.npy", RGB, labels=tmp_path / "l.csv")
    assert batches[0].labels is None and "3 labels for the 2 samples" in notes_of(batches)[0]


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("u2", 65535), ("i4", 65535)])
def test_deep_pictures_keep_their_brightness_and_precision(tmp_path, dtype, white):
    levels = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((levels * white).astype(dtype)).save(tmp_path / "a.tif")
    spec = InputSpec("x", np.dtype("f4"), ("batch", 3, 8, 8))
    (batch,) = opened(tmp_path, spec)
    np.testing.assert_allclose(batch.feeds["x"][0], [levels] * 3, atol=2e-5)


@pytest.mark.parametrize(
    "values", [np.float32([[-1, 1]]), np.float32([[0, 900]]), np.int32([[0, 200]])]
)
def test_a_picture_whose_white_is_not_clear_is_refused(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    with pytest.raises(DataError, match="not clear which is white"):
        opened(tmp_path, InputSpec("x", np.dtype("f4"), ("batch", 1, 1, 2)))


@pytest.mark.parametrize("image", [{}, {"resize": 4}, {"mean": 127.5, "std": 127.5}])
def test_a_scale_that_nothing_states_is_not_guessed(tmp_path, image):
    with pytest.raises(DataError, match="Nothing says how the model takes the pixels"):
        open_data(pictures(tmp_path, "a.png"), [RGB], Data(image=image))


@pytest.mark.parametrize(
    ("image", "white"),
    [({"scale": 1}, 255), ({"scale": "1/255"}, 1), ("yolo", 1), ({"mean": 0.5, "std": 0.25}, 2)],
)
def test_each_way_of_stating_it(tmp_path, image, white):
    Image.new("RGB", (4, 4), "white").save(tmp_path / "a.png")
    batches = open_data(tmp_path, [RGB], Data(image=image))
    assert batches[0].feeds["x"].max() == pytest.approx(white) and notes_of(batches) == ()
