"""Policies with every kind of scaler, label and observation, without a log."""

from dataclasses import replace

import numpy as np

from offbeat import Policy, TorchLearner
from offbeat.core.scalers import Affine, Scalers, unit_actions
from offbeat.core.spaces import Continuous, Discrete, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from tests.algos.toys import SPECS, small

NAMED = ObservationSpace(
    (Field("speed"), Field("road", categories=("dry", "wet")), Field("at", (2,)))
)
SHIPPING_SPECS = SPECS | {
    "continuous": replace(SPECS["continuous"], actions=Continuous((2,), (-3.0, 1.0), (5.0, 2.0))),
    "discrete": replace(SPECS["discrete"], actions=Discrete((-1, 4, 70))),
    "words": DataSpec(NAMED, Discrete(("brake", "coast", "pass"))),
    "only an image": DataSpec(ObservationSpace((), (Field("obs", (8, 8)),)), Discrete((0, 1, 2))),
}


def policy_of(name, space):
    spec = SHIPPING_SPECS[space]
    learner, size = TorchLearner(small(name), spec), max(spec.observations.size, 1)
    for weights in learner.update.weights.values():
        weights *= 3  # so that actions differ from row to row
    is_code = np.isin(np.arange(size), list(spec.observations.vocabularies))
    obs = Affine(
        tuple(np.where(is_code, 0, 0.3).tolist()), tuple(np.where(is_code, 1, 0.5).tolist())
    )
    action = unit_actions(spec.actions) if isinstance(spec.actions, Continuous) else None
    acting = {name: learner.networks[name] for name in learner.algorithm.acts_with(spec)}
    return Policy(
        learner.algorithm, spec, acting, Scalers(obs if spec.observations.size else None, action)
    )


def assert_same_actions(found, expected):
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    else:
        assert np.asarray(found).tolist() == np.asarray(expected).tolist()
