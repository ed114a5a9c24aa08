"""The moments that scalers are made from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offbeat.core.scalers import standardise_observations
from offbeat.core.spaces import Continuous, Field, ObservationSpace
from offbeat.core.spec import DataSpec, Moments, Statistics


def obs_scaler(moments, space):
    return standardise_observations(DataSpec(space, Continuous.unit(1), Statistics(moments)))


@given(st.lists(st.integers(0, 60), max_size=6))
def test_moments_of_pieces_add_up_to_those_of_the_whole(cuts):
    values = np.random.default_rng(0).normal([0, 1e6], [1, 0.5], (60, 2))
    total = sum(map(Moments.of, np.split(values, sorted(cuts))), Moments())
    assert total.count == 60
    assert total.mean == pytest.approx(values.mean(0), rel=1e-12)
    assert total.variance == pytest.approx(values.var(0))
    assert (total.low, total.high) == (tuple(values.min(0)), tuple(values.max(0)))


def test_a_constant_column_stays_constant_over_many_pieces():
    pieces = [Moments.of(np.full((rows, 2), [0.1, 1e9], np.float32)) for rows in range(1, 50)]
    scaler = obs_scaler(sum(pieces, Moments()), ObservationSpace.vector(2))
    assert scaler.scale == (1, 1)
    assert scaler.apply(np.float32([[0.1, 1e9]])).tolist() == [[0, 0]]


def test_category_codes_are_not_scaled():
    space = ObservationSpace((Field("speed"), Field("sky", categories=("fog", "rain", "sun"))))
    scaler = obs_scaler(Moments.of(np.float32([[1, 0], [5, 2]])), space)
    assert (scaler.shift, scaler.scale) == ((3, 0), (2, 1))
