"""Writing rollouts as a log that offbeat reads without flags."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.core.environments import EnvFacts
from offbeat.core.spaces import MASK_KEY
from offbeat.datasets.readers.tensors import struct, to_arrow
from offbeat.errors import InputError
from offbeat.evaluation.rollouts import Controller, Rollout, roll_out
from offbeat.evaluation.rollouts import random_controller as random_controller
from offbeat.policy.storage import drafting

_EPISODES_A_ROW_GROUP = 64
_OTHER_FORMATS = {".csv", ".tsv", ".json", ".jsonl", ".npz", ".h5", ".hdf5", ".arrow"}


def record(
    env: EnvFacts,
    controller: Controller,
    out: str | os.PathLike[str],
    *,
    episodes: int,
    seed: int = 0,
) -> dict[str, Any]:
    """Write the Parquet file `out` or, without that suffix, one inside the folder `out`."""
    out = Path(out)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out}: it already exists, and a log is never overwritten.")
    if out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{out}: logs are recorded as Parquet. Name a .parquet file or a folder.")
    file = out if out.suffix.lower() in (".parquet", ".pq") else out / "part-00000.parquet"
    tables = (_table(*each) for each in enumerate(roll_out(env, controller, episodes, seed), seed))
    rows, reward, writer = 0, 0.0, None
    try:
        with drafting(file) as draft, ExitStack() as stack:
            while group := list(islice(tables, _EPISODES_A_ROW_GROUP)):
                table = pa.concat_tables(group)
                writer = writer or stack.enter_context(pq.ParquetWriter(draft, table.schema))
                writer.write_table(table)
                rows, reward = rows + len(table), reward + table["reward"].to_numpy().sum()
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error}") from error
    return {"out": str(out), "episodes": episodes, "rows": rows, "return_mean": reward / episodes}


def _table(number: int, rollout: Rollout) -> pa.Table:
    steps, observations = len(rollout.rewards), _cells(rollout.observations)
    actions, is_last = np.array(rollout.actions), np.arange(steps) == steps - 1
    columns = {
        "episode_id": np.full(steps, number),
        "step": np.arange(steps),
        "action": actions if actions.ndim == 1 else actions.reshape(steps, -1),
        "reward": np.array(rollout.rewards),
        "terminated": is_last & rollout.terminated,
        "truncated": is_last & rollout.truncated,
    }
    if rollout.log_probs:
        columns["log_propensity"] = np.array(rollout.log_probs)
    first = rollout.observations[0]
    if rollout.masks and not (isinstance(first, Mapping) and MASK_KEY in first):
        masks = np.array(rollout.masks)
        columns |= {MASK_KEY: masks[:-1], f"next_{MASK_KEY}": masks[1:]}
    table = pa.table({name: to_arrow(values) for name, values in columns.items()})
    return table.add_column(2, "obs", observations[:-1]).add_column(5, "next_obs", observations[1:])


def _cells(observations: Sequence[Any]) -> pa.Array:
    """A Dict's or Tuple's members become the fields of a struct, and images stay uint8."""
    first = observations[0]
    if isinstance(first, Mapping | tuple):
        keys = first if isinstance(first, Mapping) else range(len(first))
        return struct({str(key): _cells([each[key] for each in observations]) for key in keys})
    values = np.array(observations)
    return to_arrow(values.astype(np.float32) if values.dtype.kind == "f" else values)
