import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcli.data.open import notes_of
from quantcli.data.split import split
from quantcli.system.errors import DataError
from tests.data.specs import labels_in, numbered, numbers_in, opened, spec

X = spec("x", "batch", 4)


def shapes_of(batches, name="x"):
    return [batch.feeds[name].shape for batch in batches]


def labelled(count):
    return {"x": numbered(count, 4), "label": np.arange(count)}


@pytest.mark.parametrize(
    ("model", "given", "fed"),
    [
        (("batch", 4), (4,), [(1, 4)]),
        (("batch", 4), (5, 4), [(5, 4)]),
        ((None, 4), (40, 4), [(32, 4), (8, 4)]),
        (("B", "N", 3), (33, 5, 3), [(32, 5, 3), (1, 5, 3)]),
        ((1, "n"), (2, 4), [(1, 4)] * 2),
        ((1, 4), (2, 1, 4), [(1, 4)] * 2),
        ((3, 4), (6, 4), [(3, 4)] * 2),
        ((3, 4), (4,), [(3, 4)]),
        ((4,), (2, 4), [(4,)] * 2),
        ((), (2,), [()] * 2),
        (("time", 4), (99, 4), [(99, 4)]),
        (("steps", "batch", 4), (99, 2, 4), [(99, 2, 4)]),
        (("samples",), (999,), [(999,)]),
    ],
)
def test_a_sample_a_batch_or_a_set_suits_the_model(model, given, fed):
    assert shapes_of(opened({"x": np.zeros(given)}, spec("x", *model))) == fed


def test_large_samples_and_long_sequences_make_small_batches():
    images = opened({"x": np.zeros((3, 3, 224, 224), "f4")}, spec("x", "batch", 3, 224, 224))
    ids = opened({"x": np.zeros((4, 512), "i8")}, spec("x", "batch", "tokens", dtype="i8"))
    assert [batch.size for batch in (*images, *ids)] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("other", "shape"),
    [
        (spec("y"), ()),
        (spec("y", 64), (64,)),
        (spec("y", "n_ids"), (64,)),
        (spec("y", 2, "e"), (2, 9)),
    ],
)
def test_a_batch_with_an_input_that_has_no_batch_axis_is_fed_as_it_comes(other, shape):
    (batch,) = opened({"x": np.zeros((64, 4)), "y": np.zeros(shape)}, X, other)
    assert (batch.size, batch.feeds["x"].shape, batch.feeds["y"].shape) == (64, (64, 4), shape)


def test_a_scalar_goes_with_every_batch_of_a_large_set():
    batches = opened({"x": numbered(320, 4), "y": np.float32(7)}, X, spec("y"))
    assert [float(batch.feeds["y"]) for batch in batches] == [7] * 10


def test_inputs_must_agree_on_the_number_of_samples():
    with pytest.raises(DataError, match="'x' has 3 samples, but 'y' has 2"):
        opened({"x": np.zeros((3, 4)), "y": np.zeros((2, 4))}, X, spec("y", "batch", 4))


def test_an_optional_input_is_fed_only_when_given():
    feeds = [{"x": np.zeros((1, 4))}, {"x": np.zeros((1, 4)), "y": np.zeros(2)}]
    batches = opened(feeds, X, spec("y", 2, optional=True))
    assert [set(batch.feeds) for batch in batches] == [{"x"}, {"x", "y"}]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 4))
def test_files_are_regrouped_for_a_fixed_batch_and_labels_follow(sizes, fixed):
    ends = list(itertools.accumulate([1, *sizes]))
    whole = labelled(ends[-1])
    feeds = [{"x": whole["x"][0], "label": 0}]
    feeds += [
        {key: array[a:b] for key, array in whole.items()} for a, b in itertools.pairwise(ends)
    ]
    batches = opened(feeds, spec("x", fixed, 4))
    numbers = numbers_in(batches)
    assert set(shapes_of(batches)) == {(fixed, 4)} and labels_in(batches) == numbers
    assert sorted(set(numbers)) == list(range(ends[-1] // fixed * fixed or ends[-1]))
    assert bool(notes_of(batches)) == bool(ends[-1] % fixed)


def test_the_batch_size_can_be_set():
    singles = [{"x": row} for row in numbered(5, 4)]
    assert shapes_of(opened(singles, X, batch_size=2)) == [(2, 4), (2, 4), (1, 4)]
    assert shapes_of(opened(labelled(99), X, batch_size="stored")) == [(99, 4)]
    with pytest.raises(DataError, match="fixed at 1"):
        opened(singles, spec("x", 1, 4), batch_size=2)


@pytest.mark.parametrize("files", [1, 50])
def test_the_cap_draws_from_the_whole_set_by_seed(files):
    feeds = [{"x": part} for part in np.split(numbered(200, 4), files)]
    first, again, other = (numbers_in(opened(feeds, X, max_samples=30, seed=s)) for s in (0, 0, 1))
    assert len(set(first)) == 30 and first == again != other
    assert max(first) - min(first) > 100


@pytest.mark.parametrize(
    ("files", "count", "held"), [(1, 200, 25), (1, 2, 1), (8, 64, 8), (2, 2, 1)]
)
def test_a_split_loses_and_repeats_nothing(files, count, held):
    batches = opened([{"x": part} for part in np.split(numbered(count, 4), files)], X)
    rest, taken = split(batches, 0.125, seed=0)
    assert sorted(numbers_in(rest) + numbers_in(taken)) == list(range(count))
    assert taken.samples == held
    assert numbers_in(split(batches, 0.125, seed=0)[1]) == numbers_in(taken)
    assert not split(batches, 0, seed=0)[1]


@pytest.mark.parametrize("model", [(8, 4), ("time", 4)])
def test_a_lone_batch_that_cannot_be_cut_is_not_split(model):
    rest, taken = split(opened({"x": numbered(8, 4)}, spec("x", *model)), 0.5, seed=0)
    assert (shapes_of(rest), len(taken)) == ([(8, 4)], 0)
