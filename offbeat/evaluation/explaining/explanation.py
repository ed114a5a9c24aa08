"""A policy's explanation, as `--json` prints it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import listing
from offbeat.evaluation.candidates import Candidate, Trained, candidate_for
from offbeat.evaluation.explaining import departures, fidelity
from offbeat.evaluation.explaining.conditions import conditions
from offbeat.evaluation.explaining.constants import Constants
from offbeat.evaluation.explaining.features import features_of, nameable
from offbeat.evaluation.explaining.growing import fitted
from offbeat.evaluation.explaining.parts import UNKNOWN, Action
from offbeat.evaluation.explaining.permutation import importance
from offbeat.evaluation.explaining.sample import Sample
from offbeat.evaluation.explaining.scores import Scores
from offbeat.evaluation.explaining.tree import Leaf, Leaves, Step, Tree, following, sql_of
from offbeat.policy.written.columns import column_name

_FEW_TESTED = 100


def explanation(
    data: OfflineData, shipped: Candidate, free: Candidate, depth: int, seed: int
) -> dict[str, Any]:
    """`free` is the policy without its limits on change, which is what the tree imitates."""
    spec, random = data.spec, np.random.default_rng(seed)
    space, action = spec.observations, Action.of(spec.actions, data.manifests[0].action_fields)
    sample = Sample.of(data, shipped.history, random)
    fit, tested = sample.sides(random)
    context = list(features_of(space, sample["obs"], space.filling.marked if space.filling else ()))
    heeded = importance(free, action, sample, random)
    # Where two features would serve, the tree asks about the one that the policy goes by.
    place = {each["feature"]: at for at, each in enumerate(heeded)}
    context.sort(key=lambda feature: place.get(feature.name, len(place)))
    wanted = action.as_logged(sample.choices_of(free))
    taken = wanted if free is shipped else action.as_logged(sample.choices_of(shipped))
    logged = sample["action"].reshape(len(sample), -1).astype(float)
    leaves: Leaves
    if isinstance(spec.actions, CandidateSet):
        offers = Offers.of(sample["candidates"])
        own = list(
            features_of(spec.actions.features, offers.features, spec.actions.gaps, "candidate.")
        )
        picked = wanted[:, 0].astype(int)
        offered = fit[picked[fit] >= 0] if picked[fit].max() >= 0 else fit
        leaves = Scores(own, context, offers.counts, picked.clip(0), offered)
        learned, measure = leaves.rows, "candidates"
        constant = fidelity.of_a_fixed_pick(offers, picked, fit, tested)
        was = logged[:, 0].astype(int)
        differs, departed = departures.among_candidates(own, offers.firsts, was, picked)
    else:
        leaves, learned, measure = Constants(action, wanted), fit, fidelity.measure_of(action)
        constant = fidelity.fidelity_of(action, wanted[tested], leaves.fit(fit))
        differs, departed = departures.departures(action, logged, taken)
    tree = fitted(context, leaves, learned, depth)
    rule = f"rule:{sql_of(tree, leaves)}"
    ruled = action.as_logged(sample.choices_of(candidate_for(rule, spec, sample=False)))
    notes = list(_notes(data, free, sample, wanted[:, action.choices], ruled, len(tested)))
    if free is not shipped:
        held = np.mean(action.distances(wanted, taken).any(axis=1))
        notes.append(
            "A rule cannot see the previous action. The tree shows what the policy aims for, and "
            f"its max_change applies on top, which holds it back in {held:.1%} of the rows."
        )
    return {
        "measure": measure,
        "fidelity": fidelity.fidelity_of(action, wanted[tested], ruled[tested]),
        "constant_fidelity": constant,
        "parts": fidelity.by_part(action, wanted[tested], ruled[tested]),
        "rule": rule,
        "depth": depth,
        "tree": _Description(action, leaves, wanted, ruled, tested).of(tree, ()),
        "departures": departed | {"where": departures.places(context, differs, fit, tested)},
        "importance": heeded,
        "rows": {"sampled": len(sample), "fitted": len(learned), "tested": len(tested)},
        "notes": notes,
    }


@dataclass(frozen=True)
class _Description:
    action: Action
    leaves: Leaves
    wanted: np.ndarray
    ruled: np.ndarray
    tested: np.ndarray

    def of(self, tree: Tree, path: Sequence[Step]) -> dict[str, Any]:
        every = np.arange(len(self.wanted))
        when = conditions(path[-1:], following(path[:-1], every))
        node = {
            "when": when[0] if when else None,
            "share": len(following(path, every)) / len(every),
        }
        if isinstance(tree, Leaf):
            rows = following(path, self.tested)
            found = fidelity.in_leaf(self.action, self.wanted[rows], self.ruled[rows])
            return node | self.leaves.describe(tree.value) | found
        sides = [(tree.yes, True), (tree.no, False)]
        return node | {"branches": [self.of(t, (*path, (tree.question, a))) for t, a in sides]}


def _notes(
    data: OfflineData,
    policy: Candidate,
    sample: Sample,
    choices: np.ndarray,
    ruled: np.ndarray,
    tested: int,
) -> Iterator[str]:
    """What the policy goes by, or does, that a rule cannot."""
    space = data.spec.observations
    if policy.history > 1:
        yield f"The policy sees the last {policy.history} observations, and a rule only the latest."
    if space.images:
        images = listing(map(column_name, space.images))
        yield f"The tree cannot look into the images ({images}) that the policy is given."
    if hidden := [column_name(f) for f in space.fields if f not in nameable(space)]:
        yield f"A rule cannot name {listing(hidden)}, which SQL takes for another name."
    if space.filling and space.filling.carried and isinstance(policy, Trained):
        yield "Where the policy gets the last known value, a rule sees a missing one."
    if data.spec.has_masks:
        codes = ruled[:, 0].astype(int)
        barred = 1 - np.mean(sample["mask"][np.arange(len(codes)), codes])
        yield (
            "A rule cannot see which actions are allowed. "
            f"This one gives an action that is not allowed in {barred:.1%} of the rows."
        )
    unknown = np.mean((choices < 0).any(axis=1))
    if unknown and isinstance(data.spec.actions, CandidateSet):
        yield f"In {unknown:.1%} of the rows the policy gives an id that is not on offer."
    elif unknown:
        yield (
            f"In {unknown:.1%} of the rows the policy gives {UNKNOWN[1:-1]}. The tree does not "
            "tell such actions apart, and the rule has a stand-in for them."
        )
    if tested < _FEW_TESTED:
        yield f"Only {tested} rows test the tree, so its fidelity is a rough figure."
