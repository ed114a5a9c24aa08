"""A policy's action for every row of a table, written beside the table's own columns."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.core import plugins
from offbeat.datasets.columns.paths import find_column
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.staging import Piece, group_pieces, pieces_in, warnings_in
from offbeat.datasets.readers.base import FAULT_COLUMN, decoding
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import list_files
from offbeat.deployment.answers import ACTION_COLUMN as ACTION_COLUMN
from offbeat.deployment.answers import Answers, Asked, as_arrow
from offbeat.deployment.output import new_table, parts_of
from offbeat.deployment.plain_tables import PlainReading
from offbeat.deployment.tables import TableReading, with_items
from offbeat.errors import InputError, listing, printable
from offbeat.policy.policy import Policy, load_policy
from offbeat.policy.written.kinds import WrittenPolicy, load_written
from offbeat.policy.written.names import UNIFORM, is_written, policy_name
from offbeat.runtime.engines import IN_PROCESS_BYTES
from offbeat.runtime.pipelines import map_items
from offbeat.runtime.startup import ray_session

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scored:
    files: list[tuple[str, int]]  # the rows of each piece, up to any bad one
    warnings: set[str]
    fault: tuple[str, str] | None = None  # its column and cause
    dropped: int = 0  # by --where


def predict(
    policy: Policy | str | Callable[..., Any],
    sources: Sequence[str],
    out: str,
    *,
    top: int | None = None,
    scores: bool = False,
    sample: bool = False,
    explore: float = 0,
    seed: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the new folder `out` of Parquet files or, given that suffix, one file.

    `top` and `scores` add a ranking. `sample` and `explore` draw the actions, and add their
    propensities. `options` are those of `DataOptions`. Only what bears on observations and
    candidates, and `where`, counts.
    """
    given, actor = DataOptions(**options), _loaded(policy)
    asked = Asked(top, scores, sample or explore > 0, seed)
    if isinstance(actor, Policy):
        actor = with_items(actor, given.action_features).exploring(explore)
        asked.check(actor)
    elif len(asked.columns) > 1:
        raise InputError("--top, --scores, --sample and --explore are for a trained policy.")
    if isinstance(actor, Policy) and actor.initial_state:
        raise InputError(
            "The policy carries a state from step to step, and predict takes each row alone. "
            "Use policy.episode(), offbeat serve or offbeat export."
        )
    target = new_table(out)
    pieces = pieces_in(list_files(sources), given)
    reading = _reading(actor, pieces, given)
    if reading is None:
        raise InputError(f"{listing(sources, 3, 300)}: the table is empty: it has zero rows.")
    on_ray = sum(piece.part.size for piece in pieces) > IN_PROCESS_BYTES
    with parts_of(target) as draft, ray_session():
        if on_ray and isinstance(actor, Policy):
            plugins.send_with_tasks(*actor.parts)
        tasks = list(enumerate(group_pieces(pieces)))
        scorer = _Scorer(actor, reading, draft, asked)
        rows, dropped = _counted(map_items(scorer, tasks, on_ray=on_ray))
        if not rows:
            raise InputError(f"{listing(sources, 3, 300)}: --where keeps none of its rows.")
    return {"out": target.name, "rows": rows, "dropped": dropped, "column": ACTION_COLUMN} | (
        {"columns": asked.columns} if len(asked.columns) > 1 else {}
    )


def _loaded(policy: Policy | str | Callable[..., Any]) -> Policy | WrittenPolicy:
    if isinstance(policy, Policy):
        return policy
    if not is_written(name := policy_name(policy)):
        return load_policy(name)
    if name == UNIFORM:
        raise InputError(
            "uniform draws from the actions of a log or an environment, and predict knows of "
            "neither. Name a run, or write always:ACTION, rule:SQL or python:MODULE:FUNCTION."
        )
    return load_written(name)


def _reading(
    policy: Policy | WrittenPolicy, pieces: list[Piece], options: DataOptions
) -> TableReading | PlainReading | None:
    derivation = policy.spec.observations.derivation if isinstance(policy, Policy) else None
    inputs = [name for name, _ in derivation.inputs] if derivation else []
    for piece in pieces:
        for table in piece.tables():
            if any(find_column(table, name) is not None for name in inputs):
                table = piece.with_absent(table, set(inputs) - options.derive.keys())
            with decoding(piece.part.file.name, piece.reader.name):
                if isinstance(policy, WrittenPolicy):
                    return PlainReading.of(policy, options, table, piece.part.file.name)
                return TableReading.of(policy.spec, options, table, piece.part.file.name)
    return None


def _counted(results: Iterable[_Scored]) -> tuple[int, int]:
    """The rows that were written, and those that were left out."""
    rows, said, dropped = Counter[str](), set[str](), 0
    for result in results:
        for name, count in result.files:
            rows[name] += count
        if result.fault:
            name, (column, cause) = result.files[-1][0], result.fault
            where = f", column {printable(column)}" if column else ""
            raise InputError(f"{name}, row {rows[name]}{where}: {cause}. Data rows count from 0.")
        for warning in sorted(result.warnings - said):
            logger.warning("%s", warning)
        said |= result.warnings
        dropped += result.dropped
    return rows.total() - dropped, dropped


@dataclass(frozen=True)
class _Scorer:
    policy: Policy | WrittenPolicy
    reading: TableReading | PlainReading
    folder: Place
    asked: Asked

    def __call__(self, task: tuple[int, list[Piece]]) -> _Scored:
        number, pieces = task
        files: list[tuple[str, int]] = []
        said, dropped, policy = set[str](), 0, self.policy
        answers = Answers(policy, self.asked, number) if isinstance(policy, Policy) else None
        with warnings.catch_warnings(record=True, action="always") as caught:
            for piece in pieces:
                name = piece.part.file.name
                for table in piece.tables():
                    if taken := [each for each in self.asked.columns if each in table.column_names]:
                        raise InputError(f"{name}: it already has a column {taken[0]}.")
                    with decoding(name, piece.reader.name):
                        observed: Any
                        source, observed = self.reading.read(table, piece)
                        beside: Any = (
                            self.reading.beside(source, table, piece)
                            if isinstance(self.reading, TableReading)
                            else None
                        )
                    if source.faults:
                        row, column, cause = min(source.faults)
                        return _Scored([*files, (name, row)], set(), (column, cause))
                    said.update(warnings_in(table))
                    kept = table.filter(~source.unread) if source.unread.any() else table
                    if len(kept):
                        added = (
                            answers(kept, observed, beside)
                            if answers
                            else self._written(observed, len(kept))
                        )
                        self._write(kept, added, f"{number:05d}-{len(files):05d}")
                    files.append((name, len(table)))
                    dropped += len(table) - len(kept)
        said |= {str(each.message) for each in caught if each.category is UserWarning}
        return _Scored(files, said, dropped=dropped)

    def _write(self, table: pa.Table, added: pa.Table, number: str) -> None:
        table = table.drop_columns([name for name in table.column_names if name == FAULT_COLUMN])
        for name in added.column_names:
            table = table.append_column(name, added[name])
        with (self.folder / f"part-{number}.parquet").writer() as file:
            pq.write_table(table, file)

    def _written(self, columns: Any, count: int) -> pa.Table:
        assert isinstance(self.policy, WrittenPolicy)
        actions = self.policy.act(columns, count)
        actions = np.array(actions.tolist()) if actions.dtype == object else actions
        return pa.table(
            {ACTION_COLUMN: as_arrow(actions[:, 0] if actions.shape[1] == 1 else actions)}
        )
