"""What the one-step peers share: reading a contest's folder, and handing back their choices."""

import json
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq


@dataclass(frozen=True, eq=False)
class Rows:
    context: pd.DataFrame
    items: pd.DataFrame | None  # each row's candidates in turn, or None for numbered actions
    choices: int
    action: np.ndarray | None = None  # a position among the choices
    reward: np.ndarray | None = None
    propensity: np.ndarray | None = None


def read(file, roles, choices=None):
    table, items = pq.read_table(file), None
    context = table.select(roles["obs"]).to_pandas()
    if "candidates" in roles:
        flat = table[roles["candidates"]].combine_chunks().flatten()
        items = pd.DataFrame({f.name: flat.field(f.name).to_pandas() for f in flat.type})
        choices = len(items) // len(table)
        ids = items.pop(roles["action"]).to_numpy().reshape(-1, choices)
    if choices and roles["action"] not in table.column_names:
        return Rows(context, items, choices)
    action, reward = (table[roles[role]].to_numpy() for role in ("action", "reward"))
    if items is not None:
        action = (ids == action[:, None]).argmax(1)
    choices = choices or int(action.max()) + 1
    return Rows(context, items, choices, action, reward, table["propensity"].to_numpy())


def serve(package, choose):
    """`choose(log, fresh, **setting)` gives the positions chosen in each set of fresh rows."""
    task = json.loads(sys.argv[1])
    for folder, runs in task["runs"].items():
        log = read(Path(folder, "log.parquet"), task["roles"])
        fresh = tuple(
            read(Path(folder, f"{name}.parquet"), task["roles"], log.choices)
            for name in task["fresh"]
        )
        for out, setting in runs.items():
            chosen = [np.asarray(each).tolist() for each in choose(log, fresh, **setting)]
            Path(out).write_text(json.dumps({"version": version(package), "chosen": chosen}))
    print("{}")
