"""Which calls are kept, and how many of them count as independent."""

from pathlib import Path

import numpy as np
import pytest

from quantcli.data.neighbours import stretch_length
from quantcli.program.inside.recorder import Recorder
from quantcli.program.inside.shared import SharedFolder
from quantcli.program.inside.spool import Limits, choose, read_calls
from quantcli.program.naming import Loaded, folders_for

LIMITS = Limits(256, 1 << 20)


def sampled(folder, outputs, limits=LIMITS):
    """The numbers of the calls that are kept, and the file that they were kept in."""
    recorder, rng = Recorder(SharedFolder(str(folder)), limits, ()), np.random.default_rng(0)
    (folder / "model").mkdir(parents=True)
    for output in outputs:
        recorder.add_call("model", {"x": rng.standard_normal((1, 16))}, [np.array([output])])
    recorder.flush()
    (file,) = folder.glob("model/*.calls")
    made, stored = read_calls(str(file))
    assert made == len(outputs) and len(stored) <= 8 * limits.calls
    return [each.call.number for each in choose(stored, limits)], file


def test_the_sample_is_from_the_whole_run_and_keeps_rare_scores(tmp_path):
    scores, rare = np.full((6000, 1), 1e-4), [17, 2500, 5990]
    scores[rare] = 0.9
    numbers, _ = sampled(tmp_path / "first", scores)
    assert len(numbers) == 256 and set(rare) <= set(numbers)
    assert np.bincount(np.array(numbers) // 1500).min() > 32
    assert sampled(tmp_path / "second", scores)[0] == numbers


def test_a_long_run_keeps_its_file_small(tmp_path):
    numbers, file = sampled(tmp_path, np.zeros((3000, 1)), Limits(256, 20 * 128))
    assert len(numbers) == 20 and max(numbers) > 2000 and file.stat().st_size < 3 * 20 * 128


def test_a_rare_class_is_kept(tmp_path):
    classes = np.random.default_rng(0).integers(0, 9, 4000)
    classes[3210] = 9
    assert 3210 in sampled(tmp_path, np.eye(10)[classes])[0]


def test_a_call_that_a_kill_has_cut_short_is_left_out(tmp_path):
    _, file = sampled(tmp_path, np.zeros((3, 1)))
    content = file.read_bytes()
    for missing in range(1, 170, 7):
        file.write_bytes(content[:-missing])
        assert [each.call.number for each in read_calls(str(file))[1]] == [0, 1]


@pytest.mark.parametrize("count", [24, 400])
@pytest.mark.parametrize(("step", "lengths"), [(256, [1]), (16, [4, 8, 16, 32])])
def test_windows_that_overlap_are_not_independent(count, step, lengths):
    sound = np.random.default_rng(0).standard_normal(256 * count)
    feeds = ({"x": sound[n * step : n * step + 256]} for n in range(count))
    assert stretch_length(np.array([(0, n) for n in range(count)]), feeds) in lengths


@pytest.mark.parametrize(
    ("paths", "folders"),
    [
        (["/app/a.onnx", "/lib/b.onnx"], [".", "."]),
        (["/a/onnx/m.onnx", "/b/onnx/M.onnx", "/b/x.onnx"], ["a/onnx", "b/onnx", "."]),
        (["/tmp/m.onnx", "/tmp/m.onnx"], ["00000000", "11111111"]),
    ],
)
def test_only_models_of_one_name_get_folders(paths, folders):
    models = [Loaded(str(n) * 64, Path(path), ()) for n, path in enumerate(paths)]
    assert list(map(str, folders_for(models))) == folders
