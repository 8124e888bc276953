"""`abs_max` and `log` against their plain formulas, through onnxruntime."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.embedding.tables import compress, gaussian, lookup, round_trip

thresholds = st.none() | st.floats(2.0**-10, 8, width=32)


@st.composite
def tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.sampled_from([(32, 16), (77, 9), (2100,), (3000, 48)]))
    table = rng.standard_t(draw(st.integers(1, 30)), shape) * 10 ** draw(st.floats(-5, 2))
    return (table * (rng.random(shape) >= draw(st.sampled_from([0, 0, 0.5])))).astype(np.float32)


@given(tables(), thresholds)
def test_abs_max(table, threshold):
    w, limit = table.astype(np.float64), threshold or np.inf
    if threshold is None and np.abs(w).max() >= 1:
        limit = float(np.float32(np.percentile(np.abs(w), 99.99)))
    w = w.clip(-limit, limit)
    largest = np.abs(w).max()
    decoded, record = round_trip(table, codec="abs_max", threshold=threshold)
    np.testing.assert_allclose(decoded, largest * np.round(127 * w / largest) / 127, rtol=1e-6)
    assert record.clipped == np.mean(np.abs(table) > limit)


@given(tables(), thresholds)
def test_log(table, threshold):
    w = table.astype(np.float64).clip(-(threshold or np.inf), threshold or np.inf)
    dictionary = 2 ** np.unique(np.round(8 * np.log2(np.abs(w[w != 0]))) / 8)[-128:]
    if not w.all():  # zero takes the place of the smallest entry
        dictionary = np.array([0, *dictionary[-127:]])
    dictionary = dictionary.astype(np.float32)
    nearest = np.abs(np.abs(w)[..., None] - dictionary).argmin(-1)
    decoded, _ = round_trip(table, codec="log", threshold=threshold)
    np.testing.assert_array_equal(decoded, np.sign(w) * dictionary[nearest])


def test_the_percentile_does_not_erase_a_sparse_table():
    table = np.zeros((1000, 64), np.float32)
    table[[3, 500, 900], [1, 2, 3]] = 5, -2, 3
    decoded, record = round_trip(table, codec="abs_max")
    np.testing.assert_allclose(decoded, table, atol=5 / 254)
    assert record.threshold is None


def test_log_codes_are_the_index_less_128_for_negative_values():
    table = np.sign(gaussian(64, 8)) * np.float32([0.25, 1, 4, 1] * 2)
    model, _ = compress(lookup(table), codec="log")
    codes = model.graph.initializers["table_codes"].const_value.numpy()
    np.testing.assert_array_equal(codes, np.array([0, 1, 2, 1] * 2) - 128 * (table < 0))
