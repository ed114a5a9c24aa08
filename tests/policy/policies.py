"""Policies with every kind of scaler, label and observation, without a log."""

from dataclasses import replace

import numpy as np

from offbeat import Policy, TorchLearner
from offbeat.core.scalers import Affine, Scalers, unit_actions
from offbeat.core.spaces import (
    CandidateSet,
    Choice,
    Continuous,
    Discrete,
    Field,
    ItemTable,
    Mixed,
    ObservationSpace,
)
from offbeat.core.spec import DataSpec, Limit
from tests.algos.toys import DOSE, ITEM, SPECS, small

NAMED = ObservationSpace(
    (Field("speed"), Field("road", categories=("dry", "wet")), Field("at", (2,)))
)
TABLE = ItemTable((7, 3, 11, 5), ("price", "genre"), (1.0, 0.0, -2.0, 1.0, 4.0, 1.0, -0.5, 0.0))
SHIPPING_SPECS = SPECS | {
    "continuous": replace(SPECS["continuous"], actions=Continuous((2,), (-3.0, 1.0), (5.0, 2.0))),
    "discrete": replace(SPECS["discrete"], actions=Discrete((-1, 4, 70))),
    "words": DataSpec(NAMED, Discrete(("brake", "coast", "pass"))),
    "only an image": DataSpec(ObservationSpace((), (Field("obs", (8, 8)),)), Discrete((0, 1, 2))),
    "catalogue": DataSpec(
        NAMED, CandidateSet(ITEM[:2], None, "sku", 4, 4.0, has_whole_ids=True, table=TABLE)
    ),
    "ids": DataSpec(
        NAMED, CandidateSet(ITEM[:2], "items", "sku", 4, 3.0, has_whole_ids=True, table=TABLE)
    ),
    "dose": replace(SPECS["mixed"], action_fields=(Field("pace"), Field("form"), Field("mg"))),
    "staged": DataSpec(
        ObservationSpace.vector(4),
        Mixed(
            (3,),
            (0, 0, 0),
            (1, 2, 10),
            choices=(
                Choice(0, (3, 7), ((0, 0, 0), (1, 0, 0)), ((0, 2, 10), (1, 2, 10))),
                replace(DOSE, low=((0, 0, 0), (0, 1, 1), (0, 2, 4))),
            ),
        ),
        action_fields=(Field("stage"), Field("form"), Field("mg")),
        limits=(Limit(2, high=9),),
    ),
    "dict": DataSpec(
        ObservationSpace.vector(4),
        Continuous.unit(7),
        action_fields=(Field("action", (2, 3), ("arms",)), Field("action", (1,), ("grip",))),
    ),
    "set-points": DataSpec(
        NAMED,
        Continuous((2,), (0.0, 1000.0), (100.0, 1001.0)),
        action_fields=(Field("steam"), Field("valve")),
        limits=(Limit(0, 20.1, 60.7, 3.0), Limit(1, change=0.01)),
    ),
    "levels": DataSpec(
        NAMED,
        Discrete((0, 10, 20, 30, 40)),
        action_fields=(Field("level"),),
        limits=(Limit(0, high=30, change=10),),
    ),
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
