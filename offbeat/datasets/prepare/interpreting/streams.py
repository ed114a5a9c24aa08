"""Whether the first rows of a log with no episode ids follow one another."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from offbeat.datasets.columns import cells, rows
from offbeat.datasets.columns.decoder import Decoder
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.rows import has, to_numpy
from offbeat.datasets.prepare.interpreting.findings import Finding
from offbeat.datasets.prepare.interpreting.layouts import DOUBTFUL_FLAGS
from offbeat.datasets.roles import is_unit, plain
from offbeat.errors import listing, printable

_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 24, 4000, 64
_MOST_COLUMNS, _MOST_STREAMS = 50, 64
_COMPARED_ROWS, _FEWEST_ENDS = 200, 15
_MUCH_CLOSER = 0.35
_SHARED = 0.95


def of_first_rows(layout: ColumnLayout, sample: pa.Table, file: str) -> Iterator[Finding]:
    roles = layout.roles
    is_told = {"episode", "next_obs", "start"} & roles.keys() or "episode" in layout.options.columns
    if is_told or layout.options.one_step or not layout.obs or len(sample) < _FEWEST_ROWS:
        return
    sample = layout.shaped(sample[:_MOST_ROWS])
    decoded = Decoder(layout).decode(sample, file)
    flags = to_numpy(decoded["flags"])
    obs = np.nan_to_num(to_numpy(decoded["obs"])[:, :_MOST_NUMBERS].astype(np.float64))
    # Ranks, so that neither units nor spikes count.
    ranks = np.stack([np.searchsorted(np.sort(each), each) for each in obs.T], axis=1) / len(obs)
    order = np.arange(len(obs))
    if "time" in roles and "step" not in roles:
        order = np.argsort(to_numpy(decoded["order"]), kind="stable")

    def apart(earlier: np.ndarray, later: np.ndarray) -> float:
        return float(np.median(np.abs(ranks[earlier] - ranks[later]).mean(axis=1)))

    if has(flags, rows.BAD).mean() > 0.5:
        return
    if partners := _next_columns(layout, sample):
        cause = f"{listing(partners)} holds the following row's observation"
        yield Finding(cause, {"columns": {"next_obs": partners}}, is_settled=True)
    if len(ends := np.flatnonzero(has(flags[order[1:-1]], rows.ENDED)) + 1) > len(order) / 2:
        return
    adjacent, random = apart(order[:-1], order[1:]), np.random.default_rng(0)
    [flag, *_] = roles.get("terminated", [""])
    is_doubtful = plain(flag) in DOUBTFUL_FLAGS and "terminated" not in layout.options.columns
    if (
        is_doubtful
        and len(ends) > 2
        and apart(order[ends - 1], order[ends]) > 3 * apart(order[ends], order[ends + 1])
    ):
        cause = f"Observations jump before each 0 in {printable(flag[1:])}, as if it marks a start"
        yield Finding(cause, {"columns": {"terminated": (), "start": (flag,)}})
    moments = to_numpy(decoded["order"]) if "order" in decoded.column_names else np.arange(len(obs))
    repeat = len(np.unique(moments)) < 0.9 * len(moments)
    has_ends = bool(len(ends)) or ("step" in roles and repeat)
    for name, codes in _id_like_columns(layout, sample):
        grouped = order[np.argsort(codes[order], kind="stable")]
        mixed = np.lexsort((random.random(len(codes)), codes))
        same = codes[grouped[:-1]] == codes[grouped[1:]]
        within, by_chance = (apart(each[:-1][same], each[1:][same]) for each in (grouped, mixed))
        changes = np.flatnonzero(np.diff(codes[order]))
        ids = {"columns": {"episode": (name,)}}
        follows = within < _MUCH_CLOSER * min(adjacent, 2 * by_chance)
        if 2 * len(changes) > len(codes) and follows:
            # One series with a period, such as the days of a week, looks the same.
            cause = f"Rows follow from the last one with the same {printable(name)}"
            is_settled = bool(len(ends)) or repeat
            yield Finding(f"{cause}, and not from the one before them", ids, is_settled)
            return
        are_blocks = not has_ends and len(changes) == codes.max() > 1
        if are_blocks and 2 * adjacent < apart(order[changes], order[changes + 1]):
            cause = f"Observations jump where {printable(name)} changes, as at a new episode"
            yield Finding(cause, ids)
            return
    lags = range(2, min(_MOST_STREAMS, len(order) // 6) + 1)
    closer = (lag for lag in lags if apart(order[:-lag], order[lag:]) < _MUCH_CLOSER * adjacent)
    if (lag := next(closer, None)) and adjacent > apart(order, random.permutation(order)) / 2:
        yield Finding(
            f"Each row is like the one {lag} rows before it and unlike the last, as when {lag} "
            "environments are interleaved. Name the column that tells them apart with "
            "--column episode=NAME"
        )
    elif _is_serial(ranks[order]):
        return
    elif len(ends) >= _FEWEST_ENDS and np.diff(ends).std() > 0.7 * np.diff(ends).mean():
        yield Finding(
            "Each observation is unrelated to the one before it and end flags fall at random, as "
            "in a shuffled table. Name the columns that give the order with --column "
            "episode=NAME --column step=NAME, or the next observation with --column next_obs=NAME"
        )
    elif not has_ends:
        cause = (
            "Nothing marks episodes, and each observation is unrelated to the one before it, as "
            "when every row is a decision of its own"
        )
        yield Finding(cause, {"one_step": True})


def likely_group(layout: ColumnLayout, sample: pa.Table) -> str | None:
    """An ignored column that is named like a user or a machine, and that episodes share."""
    names = [name for name in layout.ignored if is_unit(name) and name in sample.schema.names]
    if layout.side.group or not names:
        return None
    sample = layout.shaped(sample[:_MOST_ROWS])
    decoded = Decoder(layout).decode(sample, "")
    if "key" in decoded.column_names:
        episodes = to_numpy(decoded["key"])
    else:
        starts = rows.episode_starts(to_numpy(decoded["flags"])) | layout.options.one_step
        episodes = np.cumsum(starts)
    for name in names:
        with suppress(pa.ArrowException):
            ids = cells.texts(cells.unwrapped(sample[name]))
            pairs = pa.table({"id": ids, "episode": episodes}).group_by(["id", "episode"])
            count, units = len(np.unique(episodes)), len(ids.unique())
            if len(pairs.aggregate([])) == count and 1 < units < _SHARED * count:
                return name
    return None


def _next_columns(layout: ColumnLayout, sample: pa.Table) -> tuple[str, ...]:
    """For each column of the observation, an ignored one that holds its following value."""
    names = layout.roles["obs"]
    ignored = [name for name in layout.ignored if name in sample.schema.names][:_MOST_COLUMNS]
    if "next_obs" in layout.options.columns or len(names) > len(ignored) or layout.indirect:
        return ()
    head = {name: sample[name][:_COMPARED_ROWS].to_pylist() for name in (*names, *ignored)}

    def share(first: list[object], second: list[object]) -> float:
        return float(np.mean([a == b for a, b in zip(first, second, strict=False)]))

    def follows(later: str, name: str) -> bool:
        now = head[name]
        return share(head[later], now[1:]) > max(0.7, share(now, now[1:]) + 0.2)

    found = [next((each for each in ignored if follows(each, name)), "") for name in names]
    return tuple(found) if all(found) else ()


def _id_like_columns(layout: ColumnLayout, sample: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    """The ignored columns whose values each come several times, with a code for each value."""
    for name in [each for each in layout.ignored if each in sample.schema.names][:_MOST_COLUMNS]:
        try:
            encoded = cells.texts(cells.unwrapped(sample[name])).dictionary_encode()
        except pa.ArrowException:
            continue
        if not encoded.null_count and 1 < len(encoded.dictionary) <= len(sample) / 3:
            yield name, encoded.indices.to_numpy()


def _is_serial(ranks: np.ndarray) -> bool:
    """Whether some number is correlated with some number of the row before, beyond chance."""
    varied = ranks[:, ranks.std(axis=0) > 0]
    scores = (varied - varied.mean(axis=0)) / varied.std(axis=0)
    correlations = scores[:-1].T @ scores[1:] / len(scores)
    by_chance = (1.5 + np.sqrt(2 * np.log(2 * max(correlations.size, 1)))) / np.sqrt(len(scores))
    return bool(np.abs(correlations).max(initial=0) > max(by_chance, 0.1))
