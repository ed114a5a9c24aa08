"""Writing rollouts as a log that offbeat reads without flags."""

import os
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.datasets.rows import to_arrow
from offbeat.environments import EnvFacts
from offbeat.errors import InputError
from offbeat.evaluation.rollouts import Controller, Rollout, roll_out
from offbeat.spaces import Discrete

_EPISODES_A_ROW_GROUP = 64
_OTHER_FORMATS = {".csv", ".tsv", ".json", ".jsonl", ".npz", ".h5", ".hdf5", ".arrow"}


def random_controller(env: EnvFacts, seed: int) -> Controller:
    """Uniformly random actions."""
    random, space = np.random.default_rng(seed), env.actions
    if isinstance(space, Discrete):
        labels, log_prob = np.array(space.labels), -np.log(space.size)
        return lambda obs: (random.choice(labels, len(obs)), np.full(len(obs), log_prob))
    low, high = np.array(space.low), np.array(space.high)
    if not np.isfinite(high - low).all():
        raise InputError(f"--env {env.id} has unbounded actions, so recording needs --policy.")
    log_prob = -np.log((high - low)[high > low]).sum()
    return lambda obs: (
        random.uniform(low, high, (len(obs), len(low))),
        np.full(len(obs), log_prob),
    )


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
    draft = file.with_name(f".{file.name}.partial")
    tables = (_table(*each) for each in enumerate(roll_out(env, controller, episodes, seed), seed))
    rows, reward, writer = 0, 0.0, None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(draft.unlink, missing_ok=True)
            while group := list(islice(tables, _EPISODES_A_ROW_GROUP)):
                table = pa.concat_tables(group)
                writer = writer or stack.enter_context(pq.ParquetWriter(draft, table.schema))
                writer.write_table(table)
                rows, reward = rows + len(table), reward + table["reward"].to_numpy().sum()
            if writer:
                writer.close()
                draft.rename(file)
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error}") from error
    return {"out": str(out), "episodes": episodes, "rows": rows, "return_mean": reward / episodes}


def _table(number: int, rollout: Rollout) -> pa.Table:
    steps, observations = len(rollout.rewards), np.stack(rollout.observations)
    actions, is_last = np.array(rollout.actions), np.arange(steps) == steps - 1
    columns = {
        "episode_id": np.full(steps, number),
        "step": np.arange(steps),
        "obs": observations[:-1],
        "action": actions if actions.ndim == 1 else actions.reshape(steps, -1),
        "reward": np.array(rollout.rewards),
        "next_obs": observations[1:],
        "terminated": is_last & rollout.terminated,
        "truncated": is_last & rollout.truncated,
    }
    if rollout.log_probs:
        columns["log_propensity"] = np.array(rollout.log_probs)
    return pa.table({name: to_arrow(values) for name, values in columns.items()})
