import io
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcli.config.data import Data
from quantcli.config.resolve import resolve
from quantcli.data import arrays
from quantcli.data.fingerprint import fingerprint_batches, fingerprint_source
from quantcli.data.open import check_data_keys, notes_of
from quantcli.system.errors import ConfigError, DataError
from tests.data.specs import labels_in, numbered, numbers_in, opened, spec

X = spec("x", "batch", 4)


def test_a_folder_is_read_in_natural_order_without_hidden_files(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"b{number}.npz", x=np.full((1, number), number, "f4"))
    (tmp_path / "._b1.npz").write_text("resource fork")
    (tmp_path / "README.txt").write_text("about")
    batches = opened(tmp_path, spec("x", "batch", "width"))
    assert numbers_in(batches) == numbers_in(batches) == [1, 2, 10]
    assert "README.txt" in notes_of(batches)[0]


@pytest.mark.parametrize("form", ["npy", "stored", "copied", "compressed", "fortran"])
def test_a_whole_set_is_read_a_batch_at_a_time(tmp_path, monkeypatch, form):
    whole = numbered(512, 4096)
    path = tmp_path / ("x.npy" if form == "npy" else "x.npz")
    if form == "npy":
        np.save(path, whole)
    else:
        save = np.savez_compressed if form == "compressed" else np.savez
        save(path, label=np.arange(512), x=np.asfortranarray(whole) if form == "fortran" else whole)
    if form == "stored":
        monkeypatch.setattr(arrays, "_WORTH_A_COPY", 0)
    tracemalloc.start()
    batches = opened(path, spec("x", "batch", 4096))
    numbers = numbers_in(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers == list(range(512)) and len(batches) == 16
    assert peak < whole.nbytes / 2
    assert form == "npy" or labels_in(batches) == numbers


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("f8", "f4"),
        ("f4", "f2"),
        (">f4", "f4"),
        ("i4", "i8"),
        ("i8", "u1"),
        ("f4", "i8"),
        ("i8", "?"),
    ],
)
def test_types_are_converted(given, wanted):
    (batch,) = opened({"x": np.array([[0, 1]], given)}, spec("x", "batch", 2, dtype=wanted))
    assert batch.feeds["x"].dtype == wanted and batch.feeds["x"].tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("value", "wanted", "words"),
    [
        (np.nan, "f4", "holds NaN"),
        (-np.inf, "f4", "holds infinity"),
        (1e6, "f2", "cannot hold"),
        (0.5, "i8", "cannot hold"),
        (1 << 40, "i4", "cannot hold"),
        (-1, "u8", "cannot hold"),
        (2, "?", "cannot hold"),
        (1j, "f4", "not complex128"),
        ("a", "f4", "takes float32"),
    ],
)
def test_a_value_that_would_be_lost_names_the_file_and_input(tmp_path, value, wanted, words):
    np.savez(tmp_path / "a.npz", x=np.array([[value]]))
    with pytest.raises(DataError, match=rf"a\.npz: input 'x'.*{words}"):
        list(opened(tmp_path, spec("x", "batch", 1, dtype=wanted)))


def test_an_additive_mask_may_hold_minus_infinity():
    (batch,) = opened({"mask": np.array([[0, -np.inf]])}, spec("mask", "batch", 2))
    assert batch.feeds["mask"].tolist() == [[0, -np.inf]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"X": np.zeros((1, 4))}, "nothing for the input 'x'.*Did you mean 'X'"),
        ({"x": np.zeros((2, 5))}, r"'x' has shape \[2, 5\], but the model takes \[batch, 4\]"),
        ({"x": np.zeros((2, 4)), "label": np.zeros(3)}, "2 samples"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"x": np.zeros((0, 4))}, "no samples"),
    ],
)
def test_a_file_that_does_not_suit_is_refused_on_opening(tmp_path, content, words):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(DataError, match=rf"a\.npz.*{words}"):
        opened(tmp_path / "a.npz", X)


def test_what_is_unused_or_doubtful_is_noted(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((1, 4), "u1"), extra=np.zeros(1), label=["cat"])
    notes = " ".join(notes_of(opened(tmp_path, X)))
    assert "0 to 255" in notes and "'extra'" in notes and "'label' does not hold numbers" in notes


def test_paths_that_hold_no_data(tmp_path):
    with pytest.raises(DataError, match="path of the data is empty"):
        opened("", X)
    (tmp_path / "calib").mkdir()
    with pytest.raises(DataError, match="holds no data"):
        opened(tmp_path / "calib", X)
    with pytest.raises(DataError, match=r"does not exist\. Did you mean .*calib'"):
        opened(tmp_path / "calb", X)
    np.save(tmp_path / "calib/a.npy", np.zeros(4))
    with pytest.raises(DataError, match="a model with one input"):
        opened(tmp_path / "calib", X, spec("y", 1))
    (tmp_path / "calib/a.png").touch()
    with pytest.raises(DataError, match="one kind"):
        opened(tmp_path / "calib", X)


def test_an_archive_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "FREE_EXPANSION", 1 << 20)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((1 << 17, 4), "f4"))
    with pytest.raises(DataError, match="would unpack to 2 MiB"):
        opened(tmp_path, X)


@pytest.mark.parametrize(("shape", "words"), [((1 << 40, 4), "shorter"), ((1 << 40, 0), "over")])
def test_a_header_is_not_believed(tmp_path, shape, words):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match=words):
        opened(tmp_path, spec("x", "batch", "width"))


def _saved(suffix):
    file, x = io.BytesIO(), numbered(3, 4)
    if suffix == "pb":
        return onnx.numpy_helper.from_array(x, "x").SerializeToString()
    np.save(file, x)
    if suffix == "npz":
        member, file = file.getvalue(), io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("x.npy"), member, zipfile.ZIP_DEFLATED)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["npy", "npz", "pb"])
@settings(max_examples=100)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, suffix, data):
    content = bytearray(_saved(suffix))
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.sampled_from([1, 1, 2, 999]))] = data.draw(
        st.binary(min_size=1, max_size=2)
    )
    path = tmp_path_factory.getbasetemp() / f"input_0.{suffix}"
    path.write_bytes(content)
    try:
        for batch in opened(path, X):
            assert batch.feeds["x"].shape == (batch.size, 4) and np.isfinite(batch.feeds["x"]).all()
    except DataError as error:
        assert str(path.parent) in str(error)


def test_onnx_test_data_sets_go_by_name_or_else_by_position(tmp_path):
    for number, names in ((10, ("", "")), (2, ("y", "x"))):
        folder = tmp_path / f"test_data_set_{number}"
        folder.mkdir()
        for index, name in enumerate(names):
            array = np.full((1, 4), number + index, "f4")
            onnx.save_tensor(
                onnx.numpy_helper.from_array(array, name), folder / f"input_{index}.pb"
            )
        (folder / "output_0.pb").touch()
    batches = opened(tmp_path, X, spec("y", "batch", 4))
    assert (numbers_in(batches), numbers_in(batches, "y")) == ([3, 10], [2, 11])


def test_a_fingerprint_follows_content_alone(tmp_path):
    def fingerprints(name, value, label=0):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", np.full((1, 4), value, "f4"))
        (tmp_path / f"{name}.csv").write_text(f"a.npy,{label}")
        source = fingerprint_source(tmp_path / name, Data(labels=tmp_path / f"{name}.csv"))
        return source, fingerprint_batches(opened(tmp_path / name, X))

    first, changed, relabelled = fingerprints("a", 1), fingerprints("b", 2), fingerprints("c", 1, 1)
    assert fingerprints("moved", 1) == first
    assert changed[0] != first[0] and changed[1] != first[1]
    assert relabelled[0] != first[0] and relabelled[1] == first[1]
    assert fingerprint_source("feeds.py:make", Data()) is None


def test_a_data_key_that_no_source_reads_is_an_error(tmp_path):
    for name in ("a.npz", "a.png"):
        (tmp_path / name).touch()
    config = resolve({"data": {"image": "imagenet"}}, "calibrate")
    check_data_keys(config, tmp_path / "a.npz", tmp_path / "a.png")
    with pytest.raises(ConfigError, match=r"data\.image: has no effect on the kind of data"):
        check_data_keys(config, tmp_path / "a.npz", None)
    with pytest.raises(ConfigError, match="max_samples: has no effect without --data"):
        check_data_keys(resolve(None, "fuse", max_samples=3), None)
