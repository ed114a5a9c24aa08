"""A ward's log, and ways to read an explanation of a policy on it."""

import numpy as np
import pyarrow as pa

from offbeat.core.sql import rules
from tests.support import write_log

WARDS = np.array(["east", "north", "south", "west", "o'hare"])


def ward_log(path, rows=3000, **others):
    """Single decisions. Returns the file, and the options that read it."""
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(18, 90, rows),
        "severity": random.uniform(0, 10, rows).round(2),
        "lactate": pa.array(random.uniform(0, 4, rows).round(1), mask=random.random(rows) < 0.2),
        "ward": pa.array(random.choice(WARDS, rows), mask=random.random(rows) < 0.1),
        "smokes": random.random(rows) < 0.3,
    }
    options = {"columns": {"obs": list(columns)}, "one_step": True, "on_missing": "fill"}
    action = {"action": random.choice(["high", "low", "none"], rows)}
    return write_log(path / "ward.parquet", **columns | action | others), options


def on_fresh_rows(rule, rows=5000):
    random = np.random.default_rng(1)
    columns = {
        "age": random.integers(18, 90, rows).astype(float),
        "severity": random.uniform(0, 10, rows),
        "lactate": np.where(random.random(rows) < 0.2, np.nan, random.uniform(0, 4, rows).round(1)),
        "ward": random.choice(np.array([*WARDS.tolist(), None], object), rows),
        "smokes": random.random(rows) < 0.3,
    }
    return rules.results(rule.removeprefix("rule:"), columns, rows)[0].tolist()


def leaves_of(node):
    return [node] if "action" in node else [e for each in node["branches"] for e in leaves_of(each)]


def importance_of(found):
    return {each["feature"]: each["importance"] for each in found["importance"]}
