"""Settling categories and the kind of action once every run of the log has been seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.decoding import Decoder, too_many_categories
from offbeat.datasets.layout import Layout
from offbeat.datasets.roles import natural
from offbeat.datasets.rows import to_arrow, to_numpy
from offbeat.errors import InputError, listing
from offbeat.spaces import Field, Label, ObservationSpace, field_offsets


@dataclass(frozen=True)
class Vocabulary:
    """The log's observation space, and its action labels if the actions are discrete."""

    observations: ObservationSpace
    labels: tuple[Label, ...] | None

    def encode(self, table: pa.Table, run: Decoder) -> pa.Table:
        """Replace a run's own codes with the log's, and give actions their stored type."""
        columns = dict(zip(table.column_names, table.columns, strict=True))
        fields = self.observations.fields
        for name in {"obs", "next_obs"} & columns.keys() if self.observations.vocabularies else ():
            values = to_numpy(columns[name]).copy()
            for index, at in enumerate(field_offsets(fields)):
                if (words := fields[index].categories) is not None:
                    values[:, at] = recode(
                        values[:, at], list(run.vocabularies["obs", index]), words
                    )
            columns[name] = to_arrow(values)
        action = to_numpy(columns["action"])
        if self.labels is None:
            action = action.astype(np.float32, copy=False)
        elif ("action", 0) in run.vocabularies:
            action = recode(action[:, 0], list(run.vocabularies["action", 0]), self.labels)
        else:
            # Rows without a usable action hold a placeholder, which need not be a label.
            action = np.searchsorted(self.labels, action[:, 0]).clip(
                0, max(len(self.labels) - 1, 0)
            )
        return pa.table(columns | {"action": to_arrow(action)})


def settle(layout: Layout, runs: Sequence[Decoder], kind: str | None, source: str) -> Vocabulary:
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
    names = listing(layout.roles["action"])
    labels: tuple[Label, ...] | None = None
    if layout.action[0].categories is not None:
        if kind == "continuous":
            raise InputError(f"{source}: the actions in {names} are text, so not continuous.")
        labels = words("action", 0, layout.action[0])
    elif kind == "discrete" or (kind is None and all(run.actions_written_whole for run in runs)):
        values = sorted(set().union(*(run.action_values for run in runs)))
        if layout.action_size > 1 or len(values) > limits.CATEGORIES:
            raise InputError(
                f"{source}: a discrete action is one of at most {limits.CATEGORIES:,} values, "
                f"which the actions in {names} are not. If they are amounts, "
                "pass --action-space continuous."
            )
        label_type = int if all(value.is_integer() for value in values) else float
        labels = tuple(map(bool if layout.action[0].boolean else label_type, values))
    return Vocabulary(ObservationSpace(fields), labels)


def in_natural_order(words: set[str]) -> tuple[str, ...]:
    return tuple(sorted(words, key=lambda word: (natural(word), word)))


def recode(codes: np.ndarray, old: Sequence[Label], new: Sequence[Label]) -> np.ndarray:
    """Positions in `old` as the positions of the same labels in `new`.

    A label that `new` lacks was seen only in bad rows, whose values are never used.
    """
    position = {label: index for index, label in enumerate(new)}
    lookup = np.array([position.get(label, 0) for label in old] or [0], np.int64)
    return lookup[codes.astype(np.int64)]
