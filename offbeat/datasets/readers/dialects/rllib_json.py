"""The JSON output of RLlib's old stack: a batch of steps on each line, stored by column."""

from collections.abc import Container, Iterator
from typing import Any

import pyarrow as pa

from offbeat.datasets import limits
from offbeat.datasets.readers.base import Declared, SourceFile, merged
from offbeat.datasets.readers.packed import is_packed, unpack
from offbeat.datasets.readers.textual.json_columns import column_of, column_of_array
from offbeat.datasets.readers.textual.json_rows import first_row, rows
from offbeat.datasets.readers.textual.text import Text, TextReader
from offbeat.errors import listing, printable

_TYPES = ("SampleBatch", "MultiAgentBatch")
_ROLES = {
    "obs": "obs",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "new_obs",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "done": "dones",
    "episode": "eps_id",
    "step": "t",
    "propensity": "action_prob",
    "log_propensity": "action_logp",
}
_SUPERSEDED_BY = {"done": "terminated", "propensity": "log_propensity"}
_MOST_BATCHES = 1000  # in one table; a tiny batch takes far more memory than its values


class SampleBatchReader(TextReader):
    name = "RLlib SampleBatch JSON"

    def recognises_text(self, text: Text) -> bool:
        row = first_row(text)
        # Rows exported from a batch may keep its `type`, but hold a single step.
        is_step = isinstance(row.get("rewards"), int | float)
        return row.get("type") in _TYPES and not is_step

    def read_text(self, text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
        return merged(_batches(text, columns), _MOST_BATCHES)

    def declared(self, file: SourceFile) -> Declared:
        names = self.first_table(file).column_names
        roles = {role: (name,) for role, name in _ROLES.items() if name in names}
        kept = {role: roles[role] for role in roles if _SUPERSEDED_BY.get(role) not in roles}
        return Declared(kept, layout="RLlib SampleBatch")


def _batches(text: Text, columns: Container[str] | None) -> Iterator[pa.Table]:
    policies: set[str] = set()
    agents: set[str] = set()
    for row in rows(text):
        try:
            for batch in _policy_batches(row.cells, policies):
                table = _steps(batch, columns)
                if "agent_index" in table.column_names:
                    agents.update(map(str, table["agent_index"].drop_null().to_pylist()))
                    _require_one("agents", agents)
                if len(table):
                    yield table
        except ValueError as error:
            raise text.error(row.line, f"{error}.") from error


def _policy_batches(line: dict[str, Any], policies: set[str]) -> list[dict[str, Any]]:
    if line.get("type") == "SampleBatch":
        return [line]
    batches = line.get("policy_batches")
    if not isinstance(batches, dict) or not all(type(batch) is dict for batch in batches.values()):
        raise ValueError("not a SampleBatch or a MultiAgentBatch")
    policies.update(batches)
    _require_one("policies", policies)
    return list(batches.values())


def _require_one(kind: str, seen: set[str]) -> None:
    if len(seen) > 1:
        raise ValueError(
            f"a multi-agent log, with {kind} {listing(sorted(seen))}. offbeat learns for one "
            "agent: write each agent's steps to a log of its own"
        )


def _steps(batch: dict[str, Any], wanted: Container[str] | None) -> pa.Table:
    """A row for each step. Extras without a value a step, such as `seq_lens`, are left out."""
    if len(batch) > limits.COLUMNS:
        raise ValueError(f"more than the limit of {limits.COLUMNS:,} columns")
    columns = {}
    for name, value in batch.items():
        if wanted is None or name in wanted or name in ("actions", "agent_index"):
            try:
                columns[name] = _column(value)
            except ValueError as error:
                if name in _ROLES.values():
                    raise ValueError(f"column {printable(name)}: {error}") from error
    if "actions" not in columns:
        raise ValueError("the batch has no actions")
    steps = len(columns["actions"])
    for name, column in columns.items():
        if len(column) != steps and name in _ROLES.values():
            raise ValueError(f"column {name} has {len(column)} values for {steps} actions")
    return pa.table({name: column for name, column in columns.items() if len(column) == steps})


def _column(value: Any, depth: int = 0) -> pa.Array:
    if isinstance(value, list):
        return column_of(value, depth)
    if isinstance(value, str) and is_packed(value) and (array := unpack(value)).ndim:
        return column_of_array(array)
    if isinstance(value, dict) and value and depth < limits.NESTING:  # a Dict space
        fields = [_column(field, depth + 1) for field in value.values()]
        return pa.StructArray.from_arrays(fields, list(value))
    raise ValueError("expected a list or a packed array, with a value for each step")
