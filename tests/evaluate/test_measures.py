import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcli.evaluate.bootstrap import Sums
from quantcli.model.outputs import Recording, Results
from tests.evaluate.replay import drift_of, output_of
from tests.nets import sqnr_db


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=4),
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([1e-2, 1.0, 1e3]),
)
def test_measures_match_the_plain_formulas_over_batches_of_any_shape(shapes, dtype, scale):
    want = [(scale * normal(*shape, seed=i)).astype(dtype) for i, shape in enumerate(shapes)]
    got = [(x + 0.1 * scale * normal(*x.shape, seed=9)).astype(dtype) for x in want]
    a, b = (np.concatenate([x.ravel() for x in side]).astype(float) for side in (want, got))
    found = output_of(want, got)
    assert found.sqnr_db == pytest.approx(sqnr_db(want, got), abs=1e-3)
    assert found.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-6)
    assert found.max_abs_error == pytest.approx(np.abs(a - b).max(), rel=1e-5)


@pytest.mark.parametrize("values", [normal(4, 3), np.zeros((4, 3), np.float32), np.float32(2)])
def test_equal_outputs_are_perfect_and_finite(values):
    found = output_of([np.asarray(values)], [values], size=4)
    assert (found.sqnr_db, found.cosine, found.max_abs_error) == (200, 1, 0)


def test_agreement_and_accuracy():
    want, got = np.eye(3, dtype="f4")[[0, 1, 2, 0]], np.eye(3, dtype="f4")[[0, 1, 0, 1]]
    for labels in (np.array([0, 1, 2, 2]), np.array([[0], [1], [2], [2]]), np.eye(3)[[0, 1, 2, 2]]):
        found = output_of([want], [got], labels=[labels])
        assert found.classifier
        assert (found.top1_agreement, found.accuracy_drop) == (0.5, 0.25)
        assert (found.accuracy_before, found.accuracy_after) == (0.75, 0.5)


def test_negative_labels_are_ignored_and_foreign_ones_give_no_accuracy():
    scores = np.eye(3, dtype="f4")
    assert output_of([scores], [scores], labels=[np.array([0, -100, 1])]).accuracy_after == 0.5
    labels = [np.array([0, 1, 2]), np.array([0, 1, 7])]
    assert output_of([scores] * 2, [scores] * 2, labels=labels).accuracy_after is None


def test_segmentation_takes_its_classes_from_the_second_axis():
    want = normal(2, 3, 5, 5)
    got = want.copy()
    got[0] = -want[0]
    assert output_of([want], [got]).top1_agreement == 0.5


@pytest.mark.parametrize(
    ("name", "shape", "classifier"),
    [("y", (4, 10), True), ("embedding", (4, 10), False), ("y", (4, 6, 10), False),
     ("logits", (4, 6, 10), True), ("y", (4, 1), False), ("y", (4,), False)],
)  # fmt: skip
def test_which_outputs_count_as_classifiers(name, shape, classifier):
    outputs = [{name: normal(*shape)}]
    assert output_of(outputs, outputs).classifier == classifier


def test_ids_flags_and_text_are_compared_by_agreement():
    want = {"id": np.array([1, 2]), "flag": np.array([True, False]), "word": np.array(["a", "b"])}
    got = {"id": np.array([1, 3]), "flag": np.array([True, True]), "word": np.array(["a", "c"])}
    outputs = drift_of([want], [got]).outputs
    assert [(o.kind, o.top1_agreement) for o in outputs] == [
        ("integer", 0.5),
        ("integer", 0.5),
        ("text", 0.5),
    ]
    assert outputs[2].sqnr_db is None


def test_unsigned_differences_do_not_wrap():
    assert output_of([np.array([5], "u1")], [np.array([4], "u1")]).max_abs_error == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_in_one_batch_voids_the_measures(bad):
    want = [normal(2, 3), normal(2, 3)]
    got = [want[0], want[1].copy()]
    got[1][1, 1] = bad
    found = output_of(want, got)
    assert found.broken and "batch 1" in found.problem
    assert found.sqnr_db is found.top1_agreement is found.max_abs_error is None


def test_nan_on_both_sides_is_a_problem_but_not_the_candidates():
    values = np.array([[1, np.nan]], "f4")
    found = output_of([values], [values])
    assert "reference" in found.problem and not found.broken


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo("f4").min])
def test_a_shared_mask_does_not_drown_the_error(mask):
    want, got = normal(8, 20), normal(8, 20, seed=1)
    want[:, 3] = got[:, 3] = mask
    assert output_of([want], [got]).sqnr_db < 0


def test_shapes_that_differ_are_not_broadcast():
    assert "[4, 1] to [4, 3]" in output_of([normal(4, 1)], [normal(4, 3)]).problem


def test_empty_batches_are_passed_over():
    empty, full = normal(0, 3), normal(2, 3)
    assert output_of([empty, full], [empty, full], size=2).sqnr_db == 200
    assert output_of([empty], [empty], size=2).kind == "empty"


def test_sequences_and_strings_survive_a_recording():
    raw = {
        "rows": [np.ones((1, 2)), np.zeros((1, 2))],
        "ragged": [np.ones((1, 2)), np.ones((1, 3))],
        "words": np.array(["é", "bc"], object),
        "absent": None,
    }
    recording = Recording([Results(raw)] * 2)
    for _ in range(2):
        for outputs in recording:
            assert outputs["rows"].tolist() == [[1, 1], [0, 0]]
            assert outputs["words"].tolist() == ["é", "bc"]
            assert (outputs["ragged"].shape, outputs["absent"].size) == ((5,), 0)


def test_a_recording_holds_one_batch_in_memory():
    tracemalloc.start()
    recording = Recording(Results({"y": np.full(1 << 18, i, "f4")}) for i in range(20))
    assert [outputs["y"][0] for outputs in recording] == list(range(20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20


@pytest.mark.parametrize("count", [200, 20_000])
def test_the_interval_has_the_width_that_theory_gives(count):
    sums = Sums(2)
    values = np.random.default_rng(0).standard_normal(count)
    for chunk in np.array_split(values, 7):
        sums.add(np.stack([chunk, np.ones_like(chunk)], 1))
    low, high = sums.interval(np.divide, seed=0)
    assert low < values.mean() < high
    assert high - low == pytest.approx(2 * 1.96 / count**0.5, rel=0.15)
    assert sums.interval(np.divide, seed=0) == (low, high) != sums.interval(np.divide, seed=1)


def test_one_sample_has_no_interval():
    assert output_of([normal(1, 5)], [normal(1, 5, seed=1)]).intervals == {}


@pytest.mark.parametrize("mask", [-100.0, -1e4, 1e4, -65504.0])
def test_a_mask_of_any_size_or_sign_is_no_signal(mask):
    want = normal(8, 20)
    got = want + 0.1 * normal(8, 20, seed=1)
    right = sqnr_db([want[:, 4:]], [got[:, 4:]])
    want[:, :4] = got[:, :4] = mask
    assert output_of([want], [got]).sqnr_db == pytest.approx(right, abs=1e-3)


def test_a_mask_that_was_added_is_taken_off_again():
    want = normal(8, 20)
    got = want + 0.1 * normal(8, 20, seed=1)
    mask = np.float32(-1e4) * (np.arange(20) < 4)
    found = output_of([want + mask], [got + mask])
    assert found.sqnr_db == pytest.approx(sqnr_db([want], [got]), abs=0.05)


def test_a_loud_result_is_not_taken_for_a_mask():
    want, got = np.float32([[1013.2, 0.5, 0.3]]), np.float32([[1012.2, 0.5, 0.3]])
    assert output_of([want], [got]).sqnr_db == pytest.approx(60.1, abs=0.1)
