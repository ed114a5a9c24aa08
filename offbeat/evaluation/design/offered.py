"""A log's candidates as the estimators take them. A position means nothing outside its row."""

import numpy as np

from offbeat.core.offers import KEY_SIZE, Offers, chosen, joined_keys
from offbeat.datasets.columns.rows import hashed

Columns = dict[str, np.ndarray]

_ACTIONS = {"action": "", "own_action": "", "wanted_action": "", "next_action": "next_"}


def with_items(rows: Columns) -> Columns:
    """With the candidate that each column of actions points to, as "NAME.item"."""
    if "candidates" not in rows:
        return rows
    return rows | {
        f"{name}.item": chosen(rows[f"{prefix}candidates"], rows[name])
        for name, prefix in _ACTIONS.items()
        if name in rows
    }


def labels(rows: Columns, name: str) -> np.ndarray:
    """A column of actions, such that equal values are the same action in any rows."""
    return item_labels(rows[f"{name}.item"]) if f"{name}.item" in rows else rows[name]


def item_labels(items: np.ndarray) -> np.ndarray:
    if (keys := joined_keys(items)).any():
        return keys
    weights = np.random.default_rng(0).random(items.shape[1])
    return np.asarray(hashed((np.nan_to_num(items) * weights).sum(1)) >> np.uint64(16), np.int64)


def compacted(rows: Columns) -> Columns:
    """Without the next lists, and with copies of the others, which would keep a shard alive."""
    if "candidates" not in rows or not len(rows["candidates"]):
        return rows
    kept = {name: values for name, values in rows.items() if name != "next_candidates"}
    return kept | {"candidates": Offers.of(rows["candidates"]).cells()}


def for_critics(rows: Columns) -> Columns:
    """Q needs only the candidates that are taken: the logged one, the policy's, and its next."""
    if "action.item" not in rows:
        return rows
    now, first = np.stack([rows["action.item"], rows["own_action.item"]], 1), 0 * rows["action"]
    return {name: values for name, values in rows.items() if not name.endswith(".item")} | {
        "candidates": now[..., :-KEY_SIZE],
        "next_candidates": rows["next_action.item"][:, None, :-KEY_SIZE],
        "action": first,
        "own_action": first + 1,
        "next_action": first,
    }


def for_actors(rows: Columns, width: int) -> Columns:
    """For fitting the logging policy: lists of one length."""
    offers, action = Offers.of(rows["candidates"]).thinned(width, rows["action"])
    candidates, mask = offers.padded(width)
    kept = {
        name: rows[name] for name in ("obs", "pixels", "clock", "fold", "weight") if name in rows
    }
    return kept | {"candidates": candidates, "mask": mask, "action": action}
