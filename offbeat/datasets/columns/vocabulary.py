"""Settling categories and the kind of action once every run of the log has been seen."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from offbeat.core.spaces import Discrete, Field, Label, ObservationSpace, field_offsets
from offbeat.datasets import limits
from offbeat.datasets.columns.decoder import Decoder, too_many_categories
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import to_arrow, to_numpy
from offbeat.datasets.columns.shifts import shifted_columns
from offbeat.datasets.roles import natural
from offbeat.errors import InputError, listing


@dataclass(frozen=True)
class Vocabulary:
    """The log's observation space, and the choices of its actions, unless they are continuous."""

    observations: ObservationSpace
    choices: tuple[Discrete, ...]

    def identity(self) -> bytes:
        """What gives stored rows their meaning, in a form that no later release changes."""
        space = self.observations
        fields = [(f.name, f.shape, f.categories) for f in space.fields + space.images]
        marked = [space.filling.marked] if space.filling else []
        return json.dumps([fields, [choice.labels for choice in self.choices], *marked]).encode()

    def encode(self, table: pa.Table, run: Decoder) -> pa.Table:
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
        if not self.choices:
            return pa.table(columns | {"action": to_arrow(action.astype(np.float32, copy=False))})
        codes = []
        for entry, (index, _) in enumerate(_entries(run.layout.action)):
            labels, own = self.choices[entry].labels, run.vocabularies.get(("action", index))
            if own is not None:
                codes.append(recode(action[:, entry], list(own), labels))
            else:
                # Rows without a usable action hold a placeholder, which need not be a label.
                last = max(len(labels) - 1, 0)
                codes.append(np.searchsorted(labels, action[:, entry]).clip(0, last))
        stored = codes[0] if len(codes) == 1 else np.stack(codes, axis=1)
        return pa.table(columns | {"action": to_arrow(stored)})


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
    names = listing(layout.roles["action"])
    has_text = any(field.categories is not None for field in layout.action)
    if kind == "continuous" and (has_text or layout.mask):
        cause = "are text" if has_text else "have a mask (--column mask= switches it off)"
        raise InputError(f"{source}: the actions in {names} {cause}, so not continuous.")
    if layout.mask:
        masked = layout.mask_labels or tuple(range(layout.mask_size))
        return Vocabulary(observations, (Discrete(masked),))
    are_whole = all(run.actions_written_whole for run in runs)
    if not (has_text or kind == "discrete" or (kind is None and are_whole)):
        return Vocabulary(observations, ())

    def labels(entry: int, index: int, field: Field) -> tuple[Label, ...]:
        if field.categories is not None:
            return words("action", index, field)
        seen = [run.action_values[entry] for run in runs if run.action_values]
        values = sorted(set().union(*seen))
        if not seen or len(values) > limits.CATEGORIES:
            raise InputError(
                f"{source}: a discrete action is at most {limits.CHOICES} choices among at most "
                f"{limits.CATEGORIES:,} values, which the actions in {names} are not. "
                "If they are continuous, pass --action-space continuous."
            )
        label_type = int if all(value.is_integer() for value in values) else float
        return tuple(map(bool if field.boolean else label_type, values))

    entries = enumerate(_entries(layout.action))
    return Vocabulary(observations, tuple(Discrete(labels(at, *each)) for at, each in entries))


def _entries(fields: tuple[Field, ...]) -> list[tuple[int, Field]]:
    """For each number of the fields laid end to end, its field and that field's position."""
    return [(index, field) for index, field in enumerate(fields) for _ in range(field.size)]


def in_natural_order(words: set[str]) -> tuple[str, ...]:
    return tuple(sorted(words, key=lambda word: (natural(word), word)))


def recode(codes: np.ndarray, old: Sequence[Label], new: Sequence[Label]) -> np.ndarray:
    """Positions in `old` as the positions of the same labels in `new`.

    A label that `new` lacks was seen only in bad rows, whose values are never used.
    """
    position = {label: index for index, label in enumerate(new)}
    lookup = np.array([position.get(label, 0) for label in old] or [0], np.int64)
    return lookup[codes.astype(np.int64)]
