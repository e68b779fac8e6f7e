import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from rematlab import Context, dropout
from rematlab.kernels.dropout import keep_mask

SHAPE = (16, 256, 256)
# Five standard errors of a correlation between independent masks.
CHANCE = 5 / np.sqrt(np.prod(SHAPE))


def mask(rate=0.5, site=0, **ctx):
    return np.asarray(keep_mask(SHAPE, rate, Context(**ctx), site))


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_is_met_and_the_mean_is_kept(rate):
    out = np.asarray(dropout(jnp.ones(SHAPE), rate, Context()))
    assert (out == 0).mean() == pytest.approx(rate, abs=CHANCE * np.sqrt(rate * (1 - rate)))
    assert out.max() == pytest.approx(1 / (1 - rate))


@pytest.mark.parametrize("coordinate", ["seed", "step", "layer", "site"])
def test_each_coordinate_gives_an_independent_mask(coordinate):
    assert correlation(mask(), mask(**{coordinate: 1})) < CHANCE


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_neighbours_are_independent(axis):
    kept = mask()
    assert max(correlation(kept, np.roll(kept, lag, axis)) for lag in (1, 2, 3, 4, 7)) < CHANCE


@pytest.mark.parametrize("axis", [1, 2])
def test_all_patterns_of_eight_are_equally_likely(axis):
    assert stats.chisquare(np.bincount(np.packbits(mask(), axis).ravel())).pvalue > 1e-4


def test_no_two_features_are_correlated():
    columns = mask().reshape(-1, SHAPE[2])
    worst = np.abs(np.corrcoef(columns.T) - np.eye(SHAPE[2])).max()
    assert worst < 5.5 / np.sqrt(len(columns))


def test_a_slice_of_the_batch_gets_the_same_slice_of_the_mask():
    part = keep_mask((2, 10, 256), 0.5, Context(examples=jnp.array([9, 4]), offset=30), 0)
    np.testing.assert_array_equal(part, mask()[[9, 4], 30:40])


@pytest.mark.parametrize(("name", "axis"), [("batch", 0), ("length", 1), ("features", 2)])
def test_a_shared_mask_is_the_same_along_that_axis_alone(name, axis):
    kept = np.asarray(dropout(jnp.ones((9, 9, 9)), 0.5, Context(), shared=[name]))
    assert [bool(np.ptp(kept, other).any()) for other in range(3)] == [
        other != axis for other in range(3)
    ]
