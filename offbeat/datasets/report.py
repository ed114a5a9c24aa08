"""Telling the user what was understood of a log."""

from collections.abc import Iterator

from offbeat.datasets.manifest import Manifest
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import listing


def describe_data(data: OfflineData) -> Iterator[str]:
    for manifest in data.manifests:
        yield from describe_log(manifest)
    yield _line("Observations", str(data.spec.observations))
    yield _line("Actions", str(data.spec.actions))
    if held_out := data.held_out_transitions:
        episodes = sum(member.census.held_out_episodes for member in data.members)
        unit = f"{episodes:,} episodes" if episodes else "blocks of time"
        yield _line("Held out", f"{held_out:,} transitions in {unit}")


def describe_log(manifest: Manifest) -> Iterator[str]:
    counts, limit = manifest.accounting, manifest.options.time_limit
    files = f", {manifest.files:,} files" if manifest.files > 1 else ""
    yield _line("Data", f"{manifest.name} ({', '.join(manifest.formats)}{files})")
    yield _line(
        "Columns",
        "  ".join(f"{role}={listing(names, 8)}" for role, names in manifest.columns.items()),
    )
    if manifest.ignored_columns:
        yield _line("Ignored", listing(manifest.ignored_columns, 20))
    dropped = "".join(f", {rows:,} {reason}" for reason, rows in counts.dropped.items())
    yield _line(
        "Rows",
        f"{counts.rows:,} = {counts.transitions:,} transitions + {counts.final_observations:,} "
        f"final observations + {sum(counts.dropped.values()):,} dropped"
        + (f" ({dropped[2:]})" if dropped else ""),
    )
    yield _line(
        "Episodes",
        f"{counts.episodes:,}: {counts.terminated_episodes:,} terminated, "
        f"{counts.episodes - counts.terminated_episodes:,} truncated"
        + (f"; time limit {limit:,}" if limit else "")
        + (
            f"; mean return {manifest.profile.returns.mean[0]:,.5g}" if manifest.has_rewards else ""
        ),
    )


def _line(label: str, text: str) -> str:
    return f"{label:<13}{text}"
