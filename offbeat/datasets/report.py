"""Telling the user what was understood of a log."""

import logging
from collections.abc import Iterator

from offbeat.datasets.manifest import Manifest
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import listing, printable

logger = logging.getLogger(__name__)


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
    if held_out := data.held_out_transitions:
        episodes = sum(member.census.held_out_episodes for member in data.members)
        unit = f"{episodes:,} episodes" if episodes else "blocks of time"
        yield labelled("Held out", f"{held_out:,} transitions in {unit}")


def describe_log(manifest: Manifest) -> Iterator[str]:
    counts, limit = manifest.accounting, manifest.options.time_limit
    files = f", {manifest.files:,} files" if manifest.files > 1 else ""
    yield labelled("Data", f"{manifest.name} ({', '.join(manifest.formats)}{files})")
    yield labelled(
        "Columns",
        "  ".join(f"{role}={listing(names, 8)}" for role, names in manifest.columns.items()),
    )
    if manifest.ignored_columns:
        yield labelled("Ignored", listing(manifest.ignored_columns, 20))
    if texts := [field for field in manifest.observations.fields if field.categories is not None]:
        sizes = (f"{printable(field.name)} ({len(field.categories or ()):,})" for field in texts)
        yield labelled("Categories", listing(sizes, 20, width=200))
    dropped = "".join(f", {rows:,} {reason}" for reason, rows in counts.dropped.items())
    yield labelled(
        "Rows",
        f"{counts.rows:,} = {counts.transitions:,} transitions + {counts.final_observations:,} "
        f"final observations + {sum(counts.dropped.values()):,} dropped"
        + (f" ({dropped[2:]})" if dropped else ""),
    )
    yield labelled(
        "Episodes",
        f"{counts.episodes:,}: {counts.terminated_episodes:,} terminated, "
        f"{counts.episodes - counts.terminated_episodes:,} truncated"
        + (f"; time limit {limit:,}" if limit else "")
        + (
            f"; mean return {manifest.profile.returns.mean[0]:,.5g}" if manifest.has_rewards else ""
        ),
    )


def labelled(label: str, text: str) -> str:
    return f"{label:<13}{text}"
