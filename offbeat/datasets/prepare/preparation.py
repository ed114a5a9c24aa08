"""Preparing a log: read, check, sort into episodes and write shards, in bounded memory."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from offbeat._moved import formerly_here
from offbeat.core.spaces import ActionSpace, Continuous, space_of_choices
from offbeat.datasets.columns.layout import infer_layout
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.columns.vocabulary import Vocabulary, settle
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare import checks
from offbeat.datasets.prepare.buckets import plan_buckets, scatter
from offbeat.datasets.prepare.numbering import number_episodes
from offbeat.datasets.prepare.seams import find_seams, sort_cut_bucket
from offbeat.datasets.prepare.sharding import ShardWriter, Summary, profile
from offbeat.datasets.prepare.staging import Locator, Piece, Run, group_pieces, pieces_in, stage
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import Listing
from offbeat.datasets.storage.store import SHARD_MARK, Accounting, Manifest, log_name
from offbeat.errors import InputError, listing, printable
from offbeat.runtime.engines import AUTO, Placement
from offbeat.runtime.pipelines import map_items

SHARD_BYTES = 16 << 20
_SAMPLE_ROWS = 200
_FEW_VALUES = 100
_LARGE_CELL = 1000

__getattr__ = formerly_here("offbeat.runtime.engines")


class Preparation:
    """One log on its way to a store. Creating it reads only file headers and the first rows."""

    def __init__(
        self,
        files: Listing,
        sources: tuple[str, ...],
        options: DataOptions,
        placement: Placement = AUTO,
    ) -> None:
        self.files, self.sources, self.name = files, sources, log_name(sources)
        self._on_ray = placement.prepares_on_ray
        self.pieces = pieces_in(files, options)
        tables, first = self._first_tables()
        self.declared = first.reader.declared(first.part.file)
        self.layout = infer_layout(tables, options, self.declared, first.part.file.name)
        # Flags for both kinds of end outrank a stated limit, which recorders often overrun.
        flagged = {"terminated", "truncated"} <= self.layout.roles.keys()
        stated = {
            "time_limit": options.time_limit or (None if flagged else self.declared.time_limit),
            "action_space": options.action_space or self.declared.action_space,
        }
        self.options = options.model_copy(update=stated)

    def run(self, out: Place, scratch: Place, fingerprint: str) -> Manifest:
        """Write the shards into `out`, and return their manifest."""
        layout = self.layout
        on_ray = self._on_ray(sum(piece.part.size for piece in self.pieces))
        tasks = list(enumerate(group_pieces(self.pieces)))
        staged = map_items(partial(stage, layout, scratch), tasks, on_ray=on_ray)
        runs = [run for some in staged for run in some]
        locator = Locator(runs)
        faults = [
            replace(fault, row=first_row + fault.row)
            for run, first_row in zip(runs, locator.run_first_rows, strict=True)
            for fault in run.decoded.faults
        ]
        if faults and self.options.on_bad_rows == "error":
            raise locator.refusal(faults, sum(run.decoded.bad_rows for run in runs))
        decoded = [run.decoded for run in runs]
        vocabulary = settle(layout, decoded, self.options.action_space, self.name)
        if self.options.normalized_actions and vocabulary.choices:
            raise InputError(f"{self.name}: --normalized-actions needs continuous actions.")
        summary = self._write_shards(runs, locator, vocabulary, out, scratch)
        faults += self._misplaced_gaps(summary)
        self._refuse_unusable(summary, locator, faults)

        tally, actions = summary.tally, self._action_space(vocabulary, summary)
        dropped = {"bad row": tally.bad_rows, "in an episode with a bad row": tally.rows_beside_bad}
        return Manifest(
            fingerprint=fingerprint,
            digest=hashlib.sha256(b"".join(summary.digests) + vocabulary.identity()).hexdigest(),
            sources=self.sources,
            formats=tuple(dict.fromkeys(piece.reader.name for piece in self.pieces)),
            files=len(self.files.files),
            options=self.options,
            columns=layout.roles,
            ignored_columns=layout.ignored,
            observations=vocabulary.observations,
            action_fields=layout.action,
            actions=actions,
            action_bounds_declared=self.declared.action_bounds is not None,
            accounting=Accounting(
                rows=locator.rows,
                transitions=tally.transitions,
                final_observations=tally.final_observations,
                dropped={reason: count for reason, count in dropped.items() if count},
                episodes=tally.returns.count,
                terminated_episodes=tally.terminated_episodes,
            ),
            statistics=summary.statistics,
            weight_sum=summary.weight_sum if "weight" in layout.roles else None,
            profile=profile(summary, vocabulary.choices),
            warnings=(
                *self.declared.warnings,
                *checks.column_warnings(layout, vocabulary, self.options),
                *self._warnings(summary, runs, locator, faults, actions),
            ),
            shards=tuple(summary.shards),
            mask_fields=layout.mask,
            late_starts=tally.late_starts.count,
        )

    def _first_tables(self) -> tuple[list[pa.Table], Piece]:
        """Enough rows to tell what the columns hold, and the piece that the first come from."""
        tables: list[pa.Table] = []
        for piece in self.pieces:
            for table in piece.tables():
                if SHARD_MARK in (table.schema.metadata or {}):
                    raise InputError(
                        f"{piece.part.file.name}: this is one shard of a prepared store. Give the "
                        "store's folder; if that has no manifest, prepare the log again."
                    )
                if not tables:
                    first = piece
                tables.append(table)
                if sum(map(len, tables)) >= _SAMPLE_ROWS:
                    return tables, first
        if not tables:
            raise InputError(f"{self.name}: the log is empty: it has zero rows.")
        return tables, first

    def _write_shards(
        self, runs: list[Run], locator: Locator, vocabulary: Vocabulary, out: Place, scratch: Place
    ) -> Summary:
        layout, has_steps = self.layout, "step" in self.layout.roles
        on_ray = self._on_ray(locator.rows * layout.row_bytes)
        if "episode" not in layout.roles:
            number_episodes(runs, layout, self.options)
        bucket_rows = max(1, SHARD_BYTES // layout.row_bytes)
        buckets = plan_buckets(runs, locator.run_first_rows, bucket_rows, steps_restart=has_steps)
        spilling = list(zip(runs, locator.run_first_rows, buckets.spills, strict=True))
        list(map_items(partial(scatter, buckets, vocabulary), spilling, on_ray=on_ray))
        cut = [bucket for bucket in range(len(buckets)) if buckets.is_cut(bucket)]
        list(map_items(partial(sort_cut_bucket, buckets, has_steps, scratch), cut, on_ray=on_ray))
        seams = find_seams(scratch, cut)

        total = Summary()
        write = ShardWriter(buckets, self.options, has_steps, scratch, out)
        tasks = [(bucket, seams.get(bucket)) for bucket in range(len(buckets))]
        for summary in map_items(write, tasks, on_ray=on_ray):
            total.absorb(summary)
        return total

    def _misplaced_gaps(self, summary: Summary) -> list[Fault]:
        cause = "the cell is empty (null or NaN), although the episode goes on"
        gaps = {"action": summary.tally.no_action, "next_obs": summary.tally.no_next_obs}
        return [
            Fault(seen.first_row, self.layout.roles[role][0], cause)
            for role, seen in gaps.items()
            if seen.count
        ]

    def _refuse_unusable(self, summary: Summary, locator: Locator, faults: list[Fault]) -> None:
        tally = summary.tally
        if faults and self.options.on_bad_rows == "error":
            raise locator.refusal(faults, tally.bad_rows)
        if faults and not tally.returns.count:
            raise InputError(
                f"{self.name}: every episode has a bad row, so nothing is left. "
                f"The first is {locator.describe(min(faults))}."
            )
        if not tally.transitions:
            raise InputError(
                f"{self.name}: no row has both an action and a next observation. "
                "If each row is a whole decision, pass --one-step."
            )
        if tally.crowded_steps or 4 * tally.duplicate_steps.count > tally.rows:
            raise InputError(
                f"{locator.place(tally.duplicate_steps.first_row)}: a duplicate step, one of "
                f"{tally.duplicate_steps.count:,} in {tally.rows:,} rows. If different episodes "
                "share an id, name all the columns that tell them apart with --column episode=A,B. "
                "To go by file order and not by step, pass --column step= with no name."
            )
        if "weight" in self.layout.roles and not summary.weight_sum:
            raise InputError(f"{self.name}: every weight in {self.layout.roles['weight'][0]} is 0.")

    def _action_space(self, vocabulary: Vocabulary, summary: Summary) -> ActionSpace:
        if vocabulary.choices:
            return space_of_choices(vocabulary.choices)
        fields, seen = self.layout.action, summary.statistics.action
        shape = fields[0].shape if len(fields) == 1 else (self.layout.action_size,)
        space = Continuous(shape, seen.low, seen.high)
        if self.declared.action_bounds and len(self.declared.action_bounds[0]) == space.size:
            return space.with_bounds(*self.declared.action_bounds)
        return space

    def _warnings(
        self,
        summary: Summary,
        runs: list[Run],
        locator: Locator,
        faults: list[Fault],
        actions: ActionSpace,
    ) -> Iterator[str]:
        tally = summary.tally
        if faults:
            yield (
                f"Dropped {tally.bad_rows + tally.rows_beside_bad:,} rows in episodes with bad "
                f"rows. The first is {locator.describe(min(faults))}."
            )
        if self.files.skipped:
            yield f"Passed over files that are not data: {listing(self.files.skipped)}."
        yield from checks.episode_end_warnings(tally, self.options)
        yield from checks.continuity_warnings(tally, locator)
        yield from checks.value_warnings(summary, self.layout, locator)
        taken = summary.statistics.action
        is_flags = len(taken.mean) > 1 and min(taken.low) >= 0 and max(taken.high) == 1
        share = np.array(taken.mean)
        is_binary = is_flags and np.allclose(taken.variance, share * (1 - share))
        if is_binary and np.isclose(sum(taken.mean), 1):
            yield (
                "The actions look one-hot, but each number is taken as an action of its own, so a "
                "policy may set several or none. Log the chosen action's label instead."
            )
        for field in self.layout.obs:
            if len(field.shape) > 2 and field.size > _LARGE_CELL:
                yield (
                    f"{printable(field.name)} has the shape {field.shape} and is taken as plain "
                    "numbers. An image is uint8, with two or three axes."
                )
        if isinstance(actions, Continuous):
            yield from checks.bounds_warnings(summary.statistics.action, actions, "the file")
            values = set().union(*(seen for run in runs for seen in run.decoded.action_values))
            are_whole = 0 < len(values) <= _FEW_VALUES and all(map(float.is_integer, values))
            if are_whole and self.options.action_space is None:
                yield (
                    f"The actions ({listing(sorted(values), 5)}) are whole numbers written as "
                    "floats, and are taken as continuous. If they are choices, pass "
                    "--action-space discrete."
                )
