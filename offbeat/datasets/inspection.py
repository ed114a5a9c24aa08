"""Telling the user what was understood of a log: in brief, and as `offbeat inspect` does."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice, pairwise
from math import ceil
from typing import Any

import numpy as np

from offbeat.core.spaces import (
    ActionSpace,
    CandidateSet,
    Discrete,
    Field,
    Mixed,
    choices_of,
    entry_names,
)
from offbeat.core.spec import Moments
from offbeat.datasets.columns.layout import CHANCE_ROLES
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import as_flags
from offbeat.datasets.prepare.interpreting.findings import BEGINS_LATE
from offbeat.datasets.prepare.sharding import histogram_of, moments_of
from offbeat.datasets.storage.store import Histogram, Manifest
from offbeat.errors import listing, printable

logger = logging.getLogger(__name__)

_BAR_WIDTH = 40
_ROWS_SHOWN = 20
_SHADES = " .:-=+*#"  # ASCII, so that any terminal and any log file can show them


def inspection_facts(data: OfflineData) -> dict[str, Any]:
    [manifest] = data.manifests
    profile, observations = manifest.profile, data.spec.observations
    returns = _distribution(profile.returns, profile.return_histogram)
    return {
        **asdict(manifest.accounting),
        "return_mean": data.return_mean,
        "warnings": data.warnings,
        "layout": manifest.layout or None,
        "recognised": manifest.recognised,
        "notes": manifest.notes,
        "options": understood_options(manifest),
        "sources": manifest.sources,
        "formats": manifest.formats,
        "files": manifest.files,
        "digest": manifest.digest,
        "columns": manifest.columns,
        "ignored_columns": manifest.ignored_columns,
        "time_column": manifest.time_column,
        "time_limit": manifest.options.time_limit,
        "observations": {"shape": observations.shape, **asdict(observations)},
        "actions": _action_facts(data.spec.actions),
        "candidate_counts": profile.candidate_counts,
        "action_counts": profile.action_counts,
        "action_histograms": list(map(asdict, profile.action_histograms)),
        "lengths": _distribution(profile.lengths, profile.length_histogram),
        "returns": returns if manifest.has_rewards else None,
    }


def _action_facts(space: ActionSpace) -> dict[str, Any]:
    """A table of items is given by its size, and not by its values."""
    if not (isinstance(space, CandidateSet) and space.table):
        return asdict(space)
    table = {"items": len(space.table.ids), "fields": space.table.fields}
    return asdict(replace(space, table=None)) | {"table": table}


def understood_options(manifest: Manifest) -> dict[str, Any]:
    """The data options that read the log in the same way with nothing left to recognise."""
    options = manifest.options.given
    chosen = options.pop("columns", {})
    options.pop("keep", None)
    roles = {role: tuple(names) for role, names in chosen.items() if not names} | manifest.columns
    if chosen.get("time") and manifest.time_column:  # under --one-step it orders nothing
        roles["time"] = (manifest.time_column,)
    if "weight" not in chosen:  # naming it would silence the check of whether it is one
        roles.pop("weight", None)
    if any(
        BEGINS_LATE in note for note in manifest.notes
    ):  # a named column has to be there at once
        roles = {role: names for role, names in roles.items() if role not in CHANCE_ROLES}
    return {"columns": {role: list(names) for role, names in roles.items()}} | options


def inspection_lines(data: OfflineData) -> Iterator[str]:
    [manifest] = data.manifests
    profile = manifest.profile
    yield from describe_data(data)
    yield from _distribution_lines("Lengths", profile.lengths, profile.length_histogram, whole=True)
    if manifest.has_rewards:
        yield from _distribution_lines("Returns", profile.returns, profile.return_histogram)
    if isinstance(manifest.actions, CandidateSet):
        yield from _list_lengths(profile.candidate_counts)
    else:
        yield ""
        yield from _coverage(manifest, data.env.actions if data.env else None)
    yield ""
    yield from (f"Warning: {warning}" for warning in data.warnings)
    if not data.warnings:
        yield "No warnings."


def _coverage(manifest: Manifest, allowed: ActionSpace | None) -> Iterator[str]:
    space, counts = manifest.actions, iter(manifest.profile.action_counts)
    choices, names = dict(enumerate(choices_of(space))), entry_names(manifest.action_fields)
    if isinstance(space, Mixed):
        choices = {choice.entry: Discrete(choice.labels) for choice in space.choices}
    possible = dict(enumerate(choices_of(allowed) if allowed else ()))
    for entry, choice in choices.items():
        noun = "action" if len(names) == 1 else f"value of {printable(names[entry])}"
        taken = list(islice(counts, choice.size))
        yield from _choices(noun, choice, taken, possible.get(entry, choice))
    if len(choices) < len(names):
        yield from _continuous_coverage(manifest, choices.keys())


def _list_lengths(counts: Sequence[tuple[int, int]]) -> Iterator[str]:
    lengths, rows = np.array(counts).T
    figures = moments_of(lengths, rows), histogram_of(lengths, rows)
    return _distribution_lines("Candidates", *figures, whole=True)


def _distribution(moments: Moments, histogram: Histogram) -> dict[str, Any]:
    centre = {"mean": moments.mean[0], "std": float(moments.std[0])}
    return centre | {"min": moments.low[0], "max": moments.high[0]} | asdict(histogram)


def _distribution_lines(
    title: str, moments: Moments, histogram: Histogram, whole: bool = False
) -> Iterator[str]:
    low, high = moments.low[0], moments.high[0]
    yield ""
    if low == high:
        yield labelled(title, f"all {_figure(low)}")
        return
    centre = f"mean {_figure(moments.mean[0])}, deviation {_figure(moments.std[0])}"
    yield labelled(title, f"{centre}, from {_figure(low)} to {_figure(high)}")
    spans = list(pairwise(histogram.edges))
    if whole:  # the whole numbers in each bin; only the last bin includes its upper edge
        spans = [(ceil(start), high if end == high else ceil(end) - 1) for start, end in spans]
    names = [" to ".join(map(_figure, dict.fromkeys(span))) for span in spans]
    yield from _bars(names, histogram.shares)


def _choices(
    noun: str, space: Discrete, counts: Sequence[int], possible: Discrete
) -> Iterator[str]:
    total = sum(counts)
    yield labelled("Coverage", f"the rarest {noun} is taken {min(counts):,} times in {total:,}")
    commonest = sorted(sorted(range(space.size), key=lambda code: -counts[code])[:_ROWS_SHOWN])
    names = [printable(str(space.labels[code]), 30) for code in commonest]
    yield from _bars(names, [counts[code] / total for code in commonest])
    if space.size > _ROWS_SHOWN:
        yield f"  and {space.size - _ROWS_SHOWN:,} rarer actions"
    if unseen := set(possible.labels) - set(space.labels):
        yield f"  never taken: {listing(sorted(unseen))}"


def _continuous_coverage(manifest: Manifest, choices: Collection[int] = ()) -> Iterator[str]:
    noun = "amount" if choices else "action"
    yield labelled("Coverage", f"each {noun} as logged, from its lowest value to its highest")
    histograms = [h for at, h in enumerate(manifest.profile.action_histograms) if at not in choices]
    histograms, entries = histograms[:_ROWS_SHOWN], enumerate(entry_names(manifest.action_fields))
    names = [printable(name, 30) for at, name in entries if at not in choices]
    width = max(map(len, names[:_ROWS_SHOWN]))
    for name, histogram in zip(names, histograms, strict=False):
        steps = (len(_SHADES) - 2) / max(histogram.shares)
        shades = "".join(_SHADES[bool(share) + round(share * steps)] for share in histogram.shares)
        low, high = _figure(histogram.edges[0]), _figure(histogram.edges[-1])
        yield f"  {name:<{width}}  {low:>10} |{shades}| {high}"
    if len(names) > len(histograms):
        yield f"  and {len(names) - len(histograms):,} more"


def _bars(names: Sequence[str], shares: Sequence[float]) -> Iterator[str]:
    width = max(map(len, names))
    for name, share in zip(names, shares, strict=True):
        bar = "#" * max(round(_BAR_WIDTH * share / max(shares)), share > 0)
        yield f"  {name:>{width}}  {share:6.1%}  {bar}".rstrip()


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:,.4g}"


def announce(data: OfflineData) -> None:
    for line in describe_data(data):
        logger.info("%s", line)
    for warning in data.warnings:
        logger.warning("%s", warning)


def describe_data(data: OfflineData) -> Iterator[str]:
    for manifest in data.manifests:
        yield from describe_log(manifest)
    yield labelled("Observations", str(data.spec.observations))
    yield labelled("Actions", f"{data.spec.actions}{', masked' * data.spec.has_masks}")
    yield from _action_lines(data.spec.actions, data.manifests[0])
    if held_out := data.held_out_transitions:
        episodes = sum(member.census.held_out_episodes for member in data.members)
        unit = f"{episodes:,} episodes" if episodes else "blocks of time"
        holdout = data.members[0].holdout
        how = f"in {unit}" + f", by {listing(holdout.group)}" * bool(
            holdout.group and holdout.share
        )
        if holdout.after is not None:
            moment = holdout.after if isinstance(holdout.after, str) else f"{holdout.after:.15g}"
            how = f"from {moment} on, by {printable(str(holdout.time_column))}"
        yield labelled("Held out", f"{held_out:,} transitions {how}")


def _action_lines(space: ActionSpace, manifest: Manifest) -> Iterator[str]:
    if isinstance(space, Mixed):
        names = entry_names(manifest.action_fields)
        shown = (f"{names[c.entry]} ({listing(c.labels, 10, 20)})" for c in space.choices)
        way = "--categorical NAME says which are choices."
        if not any(isinstance(choice.labels[0], str) for choice in space.choices):
            way = "To take all as amounts, pass --action-space continuous."
        amounts = listing((names[entry] for entry in space.amounts), 8)
        yield labelled("Choices", f"{listing(shown, 8, 300)}, with {amounts}. {way}")
    if not isinstance(space, CandidateSet):
        return
    by = f"by position, from {space.first_position}"
    by = f"by {printable(space.id_name)}" if space.id_name else by
    where = f"listed in {printable(space.column)}" if space.column else "all of the table"
    longest = max((length for length, _ in manifest.profile.candidate_counts), default=0)
    thinned = f"; training sees {space.size:,} of a longer list" * (longest > space.size)
    yield labelled("Offered", f"{where}, chosen {by}{thinned}")
    features = listing(map(_feature, space.fields), 20)
    if space.fields[0].name == space.id_name:
        features += ": only the id, so nothing is known of a new item"
    yield labelled("Features", features)
    if gaps := [entry_names(space.fields)[at] for at in space.gaps[:_ROWS_SHOWN]]:
        more = f" and {len(space.gaps) - len(gaps):,} more" * (len(space.gaps) > len(gaps))
        yield labelled("Missing", f"some candidates lack {listing(gaps, _ROWS_SHOWN)}{more}")
    if table := space.table:
        file = printable(str(manifest.options.action_features), 300)
        yield labelled("Items", f"{len(table.ids):,} in {file}, with {listing(table.fields, 8)}")


def _feature(field: Field) -> str:
    if field.categories is not None:
        return f"{field.name} ({len(field.categories):,} categories)"
    return f"{field.name} ({field.size:,} numbers)" if field.shape else field.name


def describe_log(manifest: Manifest) -> Iterator[str]:
    counts, limit = manifest.accounting, manifest.options.time_limit
    files = f", {manifest.files:,} files" if manifest.files > 1 else ""
    yield labelled("Data", f"{manifest.name} ({', '.join(manifest.formats)}{files})")
    if manifest.layout or manifest.recognised:
        found = filter(None, (manifest.layout, as_flags(manifest.recognised)))
        yield labelled("Recognised", printable(": ".join(found), 400))
    yield from (labelled("Settled", note) for note in manifest.notes)
    roles = (f"{role}={listing(names, 8)}" for role, names in manifest.columns.items())
    yield labelled("Columns", "  ".join(roles))
    if manifest.ignored_columns:
        yield labelled("Ignored", listing(manifest.ignored_columns, 20))
    if name := manifest.likely_group:
        flag = printable(as_flags({"columns": {"group": name}}))
        advice = f"To hold each one's episodes out together, pass {flag}."
        yield labelled("Note", f"Several episodes share a {printable(name)}. {advice}")
    if texts := [field for field in manifest.observations.fields if field.categories is not None]:
        sizes = (f"{printable(field.name)} ({len(field.categories or ()):,})" for field in texts)
        yield labelled("Categories", listing(sizes, 20, width=200))
    if (filling := manifest.observations.filling) and filling.marked:
        names = entry_names(manifest.observations.fields)
        rules = {
            at: "last value" if at in filling.carried else _figure(filling.values[at])
            for at in filling.marked
        }
        filled = listing((f"{names[at]} ({rule})" for at, rule in rules.items()), 10)
        yield labelled("Filled", f"{filled}; each has a mark that tells where")
    dropped = "".join(f", {rows:,} {reason}" for reason, rows in counts.dropped.items())
    yield labelled(
        "Rows",
        f"{counts.rows:,} = {counts.transitions:,} transitions + {counts.final_observations:,} "
        f"final observations + {sum(counts.dropped.values()):,} dropped"
        + (f" ({dropped[2:]})" if dropped else ""),
    )
    truncated = counts.episodes - counts.terminated_episodes
    facts = [f"{counts.terminated_episodes:,} terminated, {truncated:,} truncated"]
    if limit:
        facts.append(f"time limit {limit:,}")
    if manifest.has_rewards:
        facts.append(f"mean return {manifest.profile.returns.mean[0]:,.5g}")
    yield labelled("Episodes", f"{counts.episodes:,}: {'; '.join(facts)}")


def labelled(label: str, text: str) -> str:
    return f"{label:<13}{text}"
