import pickle

import numpy as np
import pytest

from quantcli.numerics.statistics import ChannelStatistics, Histogram
from quantcli.system.threads import ahead


@pytest.mark.parametrize("shape", [(4, 100), (3, 40_009), (2, 16, 64, 64), (50_000,)])
def test_a_histogram_keeps_the_count_and_every_outlier(shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f4")
    x.reshape(-1)[[5, 77]] = 40, -90
    histogram = Histogram()
    histogram.add(x / 100)
    histogram.add(x)
    values, counts = histogram.occupied()
    assert (histogram.low, histogram.high) == (-90, 40)
    assert counts.sum() == pytest.approx(2 * x.size)
    assert counts[np.abs(values) > 10].tolist() == [1, 1]
    assert counts @ values**2 == pytest.approx(np.square(x, dtype=float).sum(), rel=0.1)


def test_zeros_and_clipped_values_are_not_counted():
    x = np.random.default_rng(0).normal(size=(2, 50_000)).astype("f4")
    histogram = Histogram()
    histogram.add(x, within=(0, 2))
    assert (histogram.low, histogram.high) == (0, 2)
    assert histogram.counts.sum() == pytest.approx((x > 0).sum(), rel=0.05)
    empty = Histogram()
    empty.add(-np.abs(x), within=(0, 2))
    assert not empty.counts.any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_noticed(bad):
    x = np.ones((2, 30_000), "f4")
    x[1, 12_345] = bad
    histogram = Histogram()
    histogram.add(x)
    assert not histogram.finite


def test_statistics_do_not_grow_with_the_data():
    rng, sizes = np.random.default_rng(0), []
    histogram, channels = Histogram(), ChannelStatistics()
    for _ in range(50):
        x = rng.normal(2, 3, (4, 6, 50)).astype("f4")
        histogram.add(x)
        channels.add(x, 1, 0, rng, 0)
        sizes.append(len(pickle.dumps((histogram, channels))))
    assert sizes[-1] < sizes[0] + 16
    np.testing.assert_allclose(channels.variance, 9, rtol=0.05)


def test_working_ahead_keeps_the_order_and_the_errors():
    assert list(ahead(iter([0, None, 2]))) == [0, None, 2]
    with pytest.raises(ZeroDivisionError):
        list(ahead(1 / x for x in (1, 0)))
