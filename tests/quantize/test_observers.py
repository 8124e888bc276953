import numpy as np
import pytest

from quantcli.config.quantization import Observer
from quantcli.numerics.statistics import Histogram
from quantcli.quantize.observers import OBSERVERS
from quantcli.quantize.observers.extremes import Observation


def observed(name, x, bits=8, **options):
    histogram = Histogram()
    for batch in np.asarray(x, "f4"):
        histogram.add(batch)
    return OBSERVERS[name](Observation(histogram, bits, False, Observer(name=name, **options)))


@pytest.fixture(scope="module")
def rng():
    return np.random.default_rng(0)


def test_the_extremes():
    x = [[[-1, 2], [0.5, 4]], [[-3, 0], [1, 1]]]
    assert observed("min_max", x) == (-3, 4)
    assert observed("abs_max", x) == (-4, 4)
    assert observed("avg", x) == (-2.5, 2.5)  # the peaks are 2, 4, 3 and 1


@pytest.mark.parametrize(("percentile", "sigmas"), [(99, 2.576), (99.99, 3.891)])
def test_a_percentile_of_a_gaussian(rng, percentile, sigmas):
    span = observed("percentile", rng.normal(size=(40, 4, 20_000)), percentile=percentile)
    assert span == pytest.approx((-sigmas, sigmas), rel=0.02)


# The best clipping values for a Laplace distribution, from Banner et al. 2019 (ACIQ).
@pytest.mark.parametrize(("bits", "limit"), [(4, 5.03), (8, 9.89)])
def test_mse_finds_the_analytic_optimum(rng, bits, limit):
    span = observed("mse", rng.laplace(size=(40, 4, 20_000)), bits)
    assert span == pytest.approx((-limit, limit), rel=0.1)


def test_entropy_cuts_a_stray_value_and_keeps_a_flat_distribution(rng):
    x = rng.uniform(-1, 1, (20, 4, 2000))
    assert observed("entropy", x) == pytest.approx((-1, 1), rel=0.02)
    x = rng.normal(size=x.shape)
    x[0, 0, 0] = 30
    assert 3 < observed("entropy", x)[1] < 8


def test_auto_clips_less_than_mse(rng):
    x = rng.laplace(size=(40, 4, 20_000))
    assert observed("mse", x)[1] < observed("auto", x)[1] < x.max()


@pytest.mark.parametrize("name", OBSERVERS)
class TestEveryObserver:
    def test_it_copes_with_zeros(self, name):
        assert observed(name, np.zeros((2, 2, 8))) == (0, 0)

    def test_it_keeps_a_sparse_tensor(self, name):
        x = np.zeros((4, 1, 100_000))
        x[:, :, 7] = 3
        assert observed(name, x)[1] == pytest.approx(3, rel=0.02)

    @pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
    def test_it_scales_with_its_input(self, name, factor):
        x = np.random.default_rng(1).normal(size=(4, 4, 1000))
        assert observed(name, x * factor) == pytest.approx(np.multiply(observed(name, x), factor))
