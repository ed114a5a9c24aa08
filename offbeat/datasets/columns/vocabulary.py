"""Settling categories and the kind of action once every run of the log has been seen."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from dataclasses import field as with_default

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import (
    CandidateSet,
    Discrete,
    Field,
    Label,
    ObservationSpace,
    field_offsets,
)
from offbeat.datasets import limits
from offbeat.datasets.columns import mixing, offering, ragged
from offbeat.datasets.columns.decoder import Decoder, too_many_categories
from offbeat.datasets.columns.keeping import FIRST_LISTED, KEPT
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.offering import in_natural_order as in_natural_order
from offbeat.datasets.columns.rows import to_arrow, to_numpy
from offbeat.datasets.columns.shifts import shifted_columns
from offbeat.errors import InputError, listing


@dataclass(frozen=True)
class Vocabulary:
    """The log's observation space, and the choices of its actions, unless they are continuous."""

    observations: ObservationSpace
    choices: tuple[Discrete, ...]
    mixed: dict[int, Discrete] = with_default(default_factory=dict)  # beside amounts, by entry
    candidates: CandidateSet | None = None

    def identity(self) -> bytes:
        """What gives stored rows their meaning, in a form that no later release changes."""
        space = self.observations
        fields = [(f.name, f.shape, f.categories) for f in space.fields + space.images]
        marked = [space.filling.marked] if space.filling else []
        added: list[object] = [(entry, choice.labels) for entry, choice in self.mixed.items()]
        if self.candidates:
            added += [(f.name, f.shape, f.categories) for f in self.candidates.fields]
        labels = [choice.labels for choice in self.choices]
        return json.dumps([fields, labels, *marked, *added]).encode()

    def encode(self, table: pa.Table, run: Decoder, first_row: int = 0) -> pa.Table:
        """Replace a run's own codes with the log's, and give actions their stored type."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        fields = self.observations.fields
        for name in {"obs", "next_obs"} & columns.keys() if self.observations.vocabularies else ():
            values = to_numpy(columns[name]).copy()
            for index, at in enumerate(field_offsets(fields)):
                if (words := fields[index].categories) is not None:
                    own_words = list(run.vocabularies["obs", index])
                    values[:, at] = recode(values[:, at], own_words, words)
            columns[name] = to_arrow(values)
        if filling := self.observations.filling:
            for name in {"obs", "next_obs"} & columns.keys():
                columns[name] = to_arrow(filling.apply(to_numpy(columns[name])))
        action = to_numpy(columns["action"])
        if self.candidates and run.offers:
            offers, own = ragged.offers_of(table), run.offers.vocabularies
            values = offering.recoded(offers.values, own, self.candidates.features.vocabularies)
            offers, stored, first = offering.in_stored_order(
                replace(offers, values=values), action, first_row, bool(self.candidates.id_name)
            )
            columns[ragged.COLUMN] = ragged.offers_to_arrow(offers)
            columns[KEPT + FIRST_LISTED] = to_arrow(first.astype(np.int16))
        elif self.choices:
            codes = [_codes(action, at, choice, run) for at, choice in enumerate(self.choices)]
            stored = codes[0] if len(codes) == 1 else np.stack(codes, axis=1)
        else:
            stored = action.astype(np.float32, copy=bool(self.mixed))
            for entry, choice in self.mixed.items():
                stored[:, entry] = _codes(action, entry, choice, run)
        return pa.table(columns | {"action": to_arrow(stored)})


def _codes(action: np.ndarray, entry: int, choice: Discrete, run: Decoder) -> np.ndarray:
    index, _ = _entries(run.layout.action)[entry]
    if (own := run.vocabularies.get(("action", index))) is not None:
        return recode(action[:, entry], list(own), choice.labels)
    # Rows without a usable action hold a placeholder, which need not be a label.
    return np.searchsorted(choice.labels, action[:, entry]).clip(0, max(choice.size - 1, 0))


def settle(
    layout: ColumnLayout, runs: Sequence[Decoder], kind: str | None, source: str
) -> Vocabulary:
    """`kind` is "discrete" or "continuous" where the user, the environment or the file says."""

    def words(role: str, index: int, field: Field) -> tuple[str, ...]:
        seen = set().union(*(run.words(role, index) for run in runs))
        if len(seen) > limits.CATEGORIES:
            raise too_many_categories(field, source)
        return in_natural_order(seen)

    fields = tuple(
        field if field.categories is None else replace(field, categories=words("obs", index, field))
        for index, field in enumerate(layout.obs)
    )
    # A column that is shifted once it is derived is no function of the row that a policy gets.
    observed = dict.fromkeys(field.column for field in fields + layout.pixels + layout.mask)
    shifted = shifted_columns(layout)
    own = [name for name in observed if name not in shifted]
    derivation = layout.deriver.derivation(own) if layout.deriver else None
    observations = ObservationSpace(fields, layout.pixels, derivation=derivation)
    if offers := [run.offers for run in runs if run.offers]:
        return Vocabulary(observations, (), candidates=offering.settled_space(offers, source))
    names = listing(layout.roles["action"])
    has_text = any(field.categories is not None for field in layout.action)
    if kind == "continuous" and (has_text or layout.mask):
        cause = "are text" if has_text else "have a mask (--column mask= switches it off)"
        raise InputError(f"{source}: the actions in {names} {cause}, so not continuous.")
    if layout.mask:
        masked = layout.mask_labels or tuple(range(layout.mask_size))
        return Vocabulary(observations, (Discrete(masked),))
    watches = [run.choices for run in runs]

    def choice(entry: int, index: int, field: Field) -> Discrete:
        if field.categories is not None:
            return Discrete(words("action", index, field))
        seen = [run.action_values[entry] for run in runs if run.action_values]
        values = sorted(set().union(*seen)) if seen else mixing.values_of(entry, watches)
        if not (seen or field in layout.possible_choices) or len(values) > limits.CATEGORIES:
            raise InputError(
                f"{source}: a discrete action is at most {limits.CHOICES} choices among at most "
                f"{limits.CATEGORIES:,} values, which the actions in {names} are not. "
                "If they are continuous, pass --action-space continuous."
            )
        label_type = int if all(value.is_integer() for value in values) else float
        return Discrete(tuple(map(bool if field.boolean else label_type, values)))

    chosen = _choice_fields(layout, runs, kind)
    entries = enumerate(_entries(layout.action))
    choices = {at: choice(at, index, field) for at, (index, field) in entries if field in chosen}
    if len(chosen) == len(layout.action):
        return Vocabulary(observations, tuple(choices.values()))
    return Vocabulary(observations, (), choices)


def _choice_fields(
    layout: ColumnLayout, runs: Sequence[Decoder], kind: str | None
) -> Sequence[Field]:
    are_whole = all(run.actions_written_whole for run in runs) and not layout.named_choices
    if kind == "discrete" or (kind is None and are_whole):
        return layout.action
    if not layout.possible_choices:
        return layout.action * any(field.categories is not None for field in layout.action)
    watches = [run.choices for run in runs]
    return mixing.choice_fields(
        layout.action, layout.possible_choices, layout.named_choices, watches
    )


def _entries(fields: tuple[Field, ...]) -> list[tuple[int, Field]]:
    """For each number of the fields laid end to end, its field and that field's position."""
    return [(index, field) for index, field in enumerate(fields) for _ in range(field.size)]


def recode(codes: np.ndarray, old: Sequence[Label], new: Sequence[Label]) -> np.ndarray:
    """Positions in `old` as the positions of the same labels in `new`.

    A label that `new` lacks was seen only in bad rows, whose values are never used.
    """
    position = {label: index for index, label in enumerate(new)}
    lookup = np.array([position.get(label, 0) for label in old] or [0], np.int64)
    return lookup[codes.astype(np.int64)]
