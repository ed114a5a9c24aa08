"""Several prepared logs, or just one, as a single dataset with common spaces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
    Discrete,
    Field,
    ObservationSpace,
    choices_of,
    space_of_choices,
)
from offbeat.core.spec import DataSpec, floats
from offbeat.datasets.columns.vocabulary import in_natural_order
from offbeat.datasets.storage.store import PreparedStore
from offbeat.datasets.streaming.blocks import Block, Conformance
from offbeat.datasets.streaming.split import Census, Split
from offbeat.errors import InputError


@dataclass(frozen=True)
class Member:
    store: PreparedStore
    weight: float
    split: Split
    census: Census

    @property
    def name(self) -> str:
        return self.store.manifest.name

    @property
    def has_propensities(self) -> bool:
        return bool({"propensity", "log_propensity"} & self.store.manifest.columns.keys())


def common_spaces(members: Sequence[Member]) -> tuple[ObservationSpace, ActionSpace]:
    """The first log's spaces, widened to hold the categories and actions of all."""
    first = members[0].store.manifest
    observations, actions = first.observations, first.actions
    for member in members[1:]:
        manifest = member.store.manifest
        try:
            masks = first.mask_fields, manifest.mask_fields
            if any(masks) and not (all(masks) and manifest.actions == actions):
                raise ValueError("their action masks differ")
            observations = _joined_observations(observations, manifest.observations)
            actions = _joined_actions(actions, manifest.actions)
        except ValueError as error:
            raise InputError(f"{first.name} and {member.name} cannot be mixed: {error}.") from None
    return observations, actions


def blocks_of(members: Sequence[Member], spec: DataSpec, held_out: bool) -> list[Block]:
    blocks, any_propensities = [], any(member.has_propensities for member in members)
    for member in members:
        manifest, vocabularies = member.store.manifest, spec.observations.vocabularies
        categories = {
            position: (own, vocabularies[position])
            for position, own in manifest.observations.vocabularies.items()
            if own != vocabularies[position]
        }
        pairs = zip(choices_of(manifest.actions), choices_of(spec.actions), strict=True)
        labels = {
            at: (own.labels, all_.labels) for at, (own, all_) in enumerate(pairs) if own != all_
        }
        weight = None
        if len(members) > 1 or manifest.weight_sum is not None:
            # Weights average 1 over the training rows, and each log's add up to its share.
            share = member.weight / sum(other.weight for other in members)
            weight = share * spec.statistics.transitions / member.census.weight_sum
        lacks_propensities = any_propensities and not member.has_propensities
        conformance = Conformance(categories, labels, weight, lacks_propensities)
        shards = zip(member.store.shards, manifest.shards, member.census.transitions, strict=True)
        for place, info, training in shards:
            count = info.transitions - training if held_out else training
            blocks.append(Block(place, count, info.goes_on, member.split, held_out, conformance))
    return blocks


def _joined_observations(first: ObservationSpace, other: ObservationSpace) -> ObservationSpace:
    if not first.is_laid_out_like(other):
        raise ValueError(f"their observations differ ({first}, against {other})")
    names, other_names = ([field.name for field in space.fields] for space in (first, other))
    if names != other_names and sorted(names) == sorted(other_names):
        raise ValueError("their observation columns differ in order; fix one with --column obs=A,B")
    extra = iter(other.vocabularies.values())

    def widened(field: Field) -> Field:
        if field.categories is None:
            return field
        return replace(field, categories=in_natural_order({*field.categories, *next(extra)}))

    return replace(first, fields=tuple(map(widened, first.fields)))


def _joined_choice(first: Discrete, other: Discrete) -> Discrete:
    if isinstance(first.labels[0], str) != isinstance(other.labels[0], str):
        raise ValueError("one's actions are text, and the other's numbers")
    return Discrete(tuple(sorted({*first.labels, *other.labels})))


def _joined_actions(first: ActionSpace, other: ActionSpace) -> ActionSpace:
    if choices_of(first) and len(choices_of(first)) == len(choices_of(other)):
        return space_of_choices(list(map(_joined_choice, choices_of(first), choices_of(other))))
    if isinstance(first, Continuous) and isinstance(other, Continuous) and first.size == other.size:
        low, high = np.minimum(first.low, other.low), np.maximum(first.high, other.high)
        return replace(first, low=floats(low), high=floats(high))
    raise ValueError(f"their actions differ ({first}, against {other})")
