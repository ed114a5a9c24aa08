"""Preparing a log: read, check, sort into episodes and write shards, in bounded memory."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from offbeat._moved import formerly_here
from offbeat.core.preprocessing import Fences
from offbeat.core.provenance import FileRows
from offbeat.core.spaces import (
    ActionSpace,
    Continuous,
    Discrete,
    Field,
    field_offsets,
    space_of_choices,
)
from offbeat.datasets.columns.candidate_layout import Positions
from offbeat.datasets.columns.layout import FILE_COLUMN
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.columns.vocabulary import Vocabulary, settle
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare import action_checks, checks
from offbeat.datasets.prepare.action_figures import candidate_set, mixed_space
from offbeat.datasets.prepare.assembly import Tally
from offbeat.datasets.prepare.dirty_values import Spikes, find_filling, find_spikes
from offbeat.datasets.prepare.editing import AS_ZEROS, BY_WHERE, edits_for
from offbeat.datasets.prepare.interpreting import findings
from offbeat.datasets.prepare.interpreting.findings import Finding
from offbeat.datasets.prepare.interpreting.reading import Reading
from offbeat.datasets.prepare.interpreting.streams import likely_group, of_first_rows
from offbeat.datasets.prepare.ledger import Ledger, keys_place, remembered, stage_with_keys
from offbeat.datasets.prepare.numbering import EpisodeCounter, number_episodes
from offbeat.datasets.prepare.padding import Tails, drop_tails, find_tails
from offbeat.datasets.prepare.rejoining import rejoin
from offbeat.datasets.prepare.sharding import Summary, profile
from offbeat.datasets.prepare.sorting import Sorter
from offbeat.datasets.prepare.staging import Locator, Piece, Run, group_pieces, pieces_in, stage
from offbeat.datasets.readers.binary.arrow import WrittenFile
from offbeat.datasets.roles import is_stream_id
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.retrying import side_by_side
from offbeat.datasets.storage.sources import Listing, file_rows
from offbeat.datasets.storage.store import Accounting, Manifest, PreparedStore, log_name
from offbeat.errors import InputError, listing
from offbeat.runtime.engines import AUTO, Placement
from offbeat.runtime.pipelines import map_items

SHARD_BYTES = 16 << 20
_SETTLED_BY_ALL = "a check has settled how to read it from all of its rows"

__getattr__ = formerly_here("offbeat.runtime.engines")


class _ReadAgain(Exception):
    """A check has changed how the log is to be read."""


class Preparation:
    """One log on its way to a store. Creating it reads only file headers and the first rows.

    With the name of a `batch` for its shards, the store also gets what an `Extension` needs.
    """

    def __init__(
        self,
        files: Listing,
        sources: tuple[str, ...],
        options: DataOptions,
        placement: Placement = AUTO,
        batch: str = "",
    ) -> None:
        self.files, self.sources, self.name = files, sources, log_name(sources)
        self._batch, self._obstacle = batch, ""
        self._given, self._on_ray = options, placement.prepares_on_ray
        self._choices: tuple[Discrete, ...] = ()  # if some labels proved to be placeholders
        self._begin()

    def run(self, out: Place, scratch: Place, fingerprint: str) -> Manifest:
        """Write the shards into `out`, and return their manifest."""
        while True:  # each new attempt has one more option set, whose check then stands down
            try:
                return self._attempt(out, scratch, fingerprint)
            except _ReadAgain:
                for folder in (out, scratch):
                    folder.remove_folder()
                    folder.make_folder()
                self._read(self.pieces)

    def _begin(self) -> None:
        self._settled: list[Finding] = []
        self.pieces = pieces_in(self.files, self._given)
        self._read(self.pieces)

    def _read(self, pieces: Iterable[Piece]) -> None:
        self._reading = reading = Reading(pieces, self._given, self.name, self._settled)
        self.declared, self.layout, self.options = reading.declared, reading.layout, reading.options
        self._open: list[Finding] = []
        self._came_in_order, self._padding = True, 0
        self._counter: EpisodeCounter | None = None
        self._parts: list[Summary] = []  # one for each shard, for the ledger

    def _check(self, found: Iterable[Finding], may_change: bool = False) -> None:
        """`may_change` if more rows could undo what is settled."""
        for finding in found if self.options.rules > 1 else ():
            if finding.is_settled:
                self._settled.append(finding)
                self._obstacle = _SETTLED_BY_ALL if may_change else self._obstacle
                raise _ReadAgain
            self._open.append(finding)

    def _attempt(self, out: Place, scratch: Place, fingerprint: str) -> Manifest:
        layout, reading = self.layout, self._reading
        self._check(of_first_rows(layout, reading.sample, reading.file))
        if layout.candidates:
            self._check(findings.first_position(layout, layout.candidates.positions, False))
        runs = self._staged(out, scratch)
        locator, watches = Locator(runs), [run.decoded.watch for run in runs]
        faults = [
            replace(fault, row=first_row + fault.row)
            for run, first_row in zip(runs, locator.run_first_rows, strict=True)
            for fault in run.decoded.faults
        ]
        self._check(findings.late_texts(layout, watches))
        self._check(findings.late_propensities(watches))
        self._check(findings.unknown_rewards(layout, faults))
        offers = [run.decoded.offers for run in runs if run.decoded.offers]
        positions = sum((each.positions for each in offers), Positions())
        self._check(findings.first_position(layout, positions, True), may_change=True)
        if faults and self.options.on_bad_rows == "error":
            bad_rows = sum(run.decoded.bad_rows for run in runs)
            hint = action_checks.hint(layout, faults, [run.decoded for run in runs])
            raise locator.refusal(faults, bad_rows, checks.filling_hint(layout, faults) + hint)
        tails = self._tails(runs, locator)
        self._check(findings.zero_rows(layout, tails, locator.rows), may_change=True)
        if self.options.zero_rows == "drop":
            drop_tails(runs, locator, tails)
            self._padding = tails.rows
        vocabulary = self._vocabulary(runs)
        spikes = self._spikes(runs, vocabulary)
        fences = {name: _fences(name, spikes[name]) for name in ("obs", "action") if spikes[name]}
        summary = self._write_shards(runs, locator, vocabulary, fences, out, scratch)
        tally = summary.tally
        self._check(
            findings.of_episodes(layout, tally, watches, self.declared.layout), may_change=True
        )
        faults += self._misplaced_gaps(summary)
        self._refuse_unusable(summary, locator, faults)
        self._drop_placeholder_labels(vocabulary, summary)

        actions = self._action_space(vocabulary, summary)
        dropped = {"bad row": tally.bad_rows, "in an episode with a bad row": tally.rows_beside_bad}
        if spikes["reward"]:
            summary.outliers.pop("reward", None)
        warnings = (
            *self.declared.warnings,
            *reading.warnings,
            *sorted(set().union(*(run.warnings for run in runs)))[:3],
            *map(str, self._open),
            *checks.column_warnings(layout, vocabulary, self.options),
            *checks.role_warnings(layout, self.declared, summary),
            *checks.spike_warnings(spikes, layout, locator),
            *action_checks.candidate_warnings(layout, actions, summary.offered, offers),
            *self._warnings(summary, runs, locator, faults, actions),
        )
        roles = {
            r: tuple(n for n in names if n != FILE_COLUMN) for r, names in layout.roles.items()
        } | {"group": layout.side.group}
        manifest = Manifest(
            fingerprint=fingerprint,
            digest=hashlib.sha256(b"".join(summary.digests) + vocabulary.identity()).hexdigest(),
            sources=self.sources,
            formats=self._formats(),
            files=len(self.files.files),
            options=self.options,
            columns={role: names for role, names in roles.items() if names},
            ignored_columns=tuple(n for n in layout.ignored if n not in layout.side.group),
            observations=vocabulary.observations,
            action_fields=layout.action,
            actions=actions,
            action_bounds_declared=self.declared.action_bounds is not None,
            accounting=Accounting(
                rows=locator.rows,
                transitions=tally.transitions,
                final_observations=tally.final_observations,
                dropped=dict(Counter(dropped) + tally.dropped),
                episodes=tally.returns.count,
                terminated_episodes=tally.terminated_episodes,
            ),
            statistics=summary.statistics,
            weight_sum=summary.weight_sum if "weight" in layout.roles else None,
            profile=profile(summary, vocabulary.choices or [*vocabulary.mixed.values()]),
            warnings=warnings,
            shards=tuple(summary.shards),
            mask_fields=layout.mask,
            late_starts=tally.late_starts.count,
            layout=self.declared.layout,
            recognised=reading.recognised,
            notes=reading.notes,
            fences=fences,
            cuts=self._cuts(summary),
            is_fragmented=checks.is_fragmented(tally, self.options),
            kept=layout.side.kept,
            time_column=layout.side.time,
            likely_group=likely_group(layout, reading.sample),
            decisions=hashlib.sha256(b"".join(summary.decisions)).hexdigest(),
            file_rows=self._file_rows(locator, summary),
        )
        if self._batch:
            ledger = self._ledger(runs, tails, summary, any(spikes.values()), out)
            PreparedStore(out, manifest).beside("ledger").write(ledger.dumps())
        return manifest

    def _staged(self, out: Place, scratch: Place) -> list[Run]:
        on_ray = self._on_ray(sum(piece.part.size for piece in self.pieces))
        tasks = list(enumerate(group_pieces(self.pieces)))
        read = partial(stage, self.layout, scratch)
        if self._batch:
            read = partial(stage_with_keys, self.layout, scratch, out, self._batch)
        return [run for some in map_items(read, tasks, on_ray=on_ray) for run in some]

    def _tails(self, runs: list[Run], locator: Locator) -> Tails:
        return find_tails(runs, locator)

    def _formats(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.reader.name for piece in self.pieces))

    @property
    def _layout_digest(self) -> str:
        return hashlib.sha256(repr(self.layout).encode()).hexdigest()

    def _ledger(
        self, runs: list[Run], tails: Tails, summary: Summary, has_spikes: bool, out: Place
    ) -> Ledger:
        options = self.options
        obstacles = {
            self._obstacle: self._obstacle,
            "missing values are filled from all of its rows": options.fills and self.layout.obs,
            "its spikes are clipped to the range of all of its rows": has_spikes,
            "its rows are put in order across files": (
                options.chain == "rejoin" or not self._came_in_order
            ),
            "rows of zeros or of resets are dropped from it": (
                "drop" in (options.zero_rows, options.reset_rows)
            ),
            _SETTLED_BY_ALL: self._choices,
        }
        if obstacle := next((why for why, holds in obstacles.items() if holds), ""):
            return Ledger(obstacle)
        return Ledger(
            settled=self._settled,
            layout=self._layout_digest,
            names=[(file.name, file.label) for file in self.files.files],
            runs=[replace(run, place=self._keys_of(run, out)) for run in runs],
            counter=self._counter,
            tails=tails,
            counts=summary.tally.counts_without(Tally()),
            shards=self._parts,
        )

    def _keys_of(self, run: Run, out: Place) -> Place:
        return keys_place(out, self._batch, run)

    def _file_rows(self, locator: Locator, summary: Summary) -> tuple[FileRows, ...]:
        named = {file.name: file for file in self.files.files if not isinstance(file, WrittenFile)}
        if not named:
            return ()
        files = [named[name] for name in locator.file_names]
        counts = np.diff([*locator.file_first_rows, locator.rows]).tolist()
        return tuple(side_by_side(file_rows, files, counts, np.asarray(summary.places).tolist()))

    def _cuts(self, summary: Summary) -> int:
        return summary.tally.reused_ids.count if self.options.where or self.options.max_gap else 0

    def _spiky_fields(self, vocabulary: Vocabulary) -> dict[str, tuple[Field, ...]]:
        layout = self.layout
        action = tuple(  # a choice, like a category, has no spikes
            replace(field, categories=()) if at in vocabulary.mixed else field
            for field, at in zip(layout.action, field_offsets(layout.action), strict=True)
        )
        columns = {
            "obs": layout.obs,
            "action": () if vocabulary.choices or layout.candidates else action,
            "reward": tuple(map(Field, layout.roles.get("reward", ()))),
        }
        return columns if self.options.spikes == "clip" else dict.fromkeys(columns, ())

    def _spikes(self, runs: list[Run], vocabulary: Vocabulary) -> dict[str, list[Spikes]]:
        """A rare large action or reward may well be real, so those need more to count."""
        found = {
            name: find_spikes(runs, name, fields) if fields else []
            for name, fields in self._spiky_fields(vocabulary).items()
        }
        found["action"] = [each for each in found["action"] if each.is_sentinel or each.count <= 2]
        found["reward"] = [each for each in found["reward"] if each.is_sentinel]
        return found

    def _vocabulary(self, runs: list[Run]) -> Vocabulary:
        found = settle(
            self.layout, [run.decoded for run in runs], self.options.action_space, self.name
        )
        if self.options.normalized_actions and found.choices:
            raise InputError(f"{self.name}: --normalized-actions needs continuous actions.")
        filling = find_filling(runs, self.layout, self.name)
        found = replace(found, observations=replace(found.observations, filling=filling))
        if self._choices and found.mixed:
            return replace(found, mixed=dict(zip(found.mixed, self._choices, strict=True)))
        return replace(found, choices=self._choices or found.choices)

    def _drop_placeholder_labels(self, vocabulary: Vocabulary, summary: Summary) -> None:
        if taken := self._choices_without_placeholders(vocabulary, summary):
            self._choices = taken
            raise _ReadAgain

    def _choices_without_placeholders(
        self, vocabulary: Vocabulary, summary: Summary
    ) -> tuple[Discrete, ...]:
        """An action that only the rows which an edit removed had taken is not one to choose."""
        options, counts = self.options, summary.tally.action_counts
        choices = vocabulary.choices or tuple(vocabulary.mixed.values())
        taken = tuple(
            Discrete(tuple(label for code, label in enumerate(choice.labels) if counts[part, code]))
            for part, choice in enumerate(choices)
        )
        is_edited = options.shift or "drop" in (options.reset_rows, options.zero_rows)
        is_due = is_edited and taken != choices and not self.layout.mask and not self._choices
        return taken if is_due else ()

    def _write_shards(
        self,
        runs: list[Run],
        locator: Locator,
        vocabulary: Vocabulary,
        fences: dict[str, Fences],
        out: Place,
        scratch: Place,
    ) -> Summary:
        layout, options = self.layout, self.options
        can_rejoin = options.chain == "rejoin" and "next_obs" in layout.roles
        is_rejoined = can_rejoin and rejoin(runs, vocabulary)
        if "episode" not in layout.roles and not is_rejoined:
            self._counter = number_episodes(runs, layout, options)
            self._came_in_order = self._counter is not None
        sorter = self._sorter(locator, vocabulary, fences, is_rejoined)
        total = Summary(Tally(dropped=Counter({AS_ZEROS: self._padding})))
        writer, dropped = sorter.sorted(runs, locator.run_first_rows, out, scratch)
        total.tally.dropped.update(dropped - Counter({BY_WHERE: self._padding}))
        for part in sorter.shards(writer):
            total.absorb(part)
            if self._batch and part.shards:
                self._parts.append(remembered(part, 1 / len(writer.buckets), not self._parts))
        return total

    def _sorter(
        self,
        locator: Locator,
        vocabulary: Vocabulary,
        fences: dict[str, Fences],
        is_rejoined: bool = False,
    ) -> Sorter:
        layout = self.layout
        roles = [role for role in layout.roles if not (is_rejoined and role in ("step", "time"))]
        edits = edits_for(layout, vocabulary.observations.filling, self._reading.max_gap)
        how = {
            "options": self.options,
            "has_steps": "step" in roles,
            "roles": tuple(roles),
            "edits": edits,
            "fences": fences,
            "groups_pieces": self._groups_pieces(),
            "file_first_rows": np.array(locator.file_first_rows),
            "choice_entries": tuple(vocabulary.mixed),
            "batch": self._batch,
        }
        return Sorter(layout, vocabulary, how, SHARD_BYTES, self._on_ray)

    def _groups_pieces(self) -> bool:
        """Whether the pieces that --where leaves of an episode are to be held out together."""
        roles, options = self.layout.roles, self.options
        ids = roles.get("episode", ())
        marks = {"terminated", "truncated", "done", "start", "step"} & roles.keys()
        has_episodes = not self.layout.has_stream_ids if ids else bool(marks)
        is_cut_otherwise = options.max_gap or options.chain or options.one_step
        return bool(options.where) and has_episodes and not is_cut_otherwise

    def _misplaced_gaps(self, summary: Summary) -> list[Fault]:
        cause = "the cell is empty (null or NaN), although the episode goes on"
        gaps = {"action": summary.tally.no_action, "next_obs": summary.tally.no_next_obs}
        faults = [
            Fault(seen.first_row, self.layout.roles[role][0], cause)
            for role, seen in gaps.items()
            if seen.count
        ]
        if (unfit := summary.tally.unfit).count:
            cause = "after --shift it has no reward, or an action that its mask forbids"
            faults.append(Fault(unfit.first_row, "", cause))
        return faults

    def _refuse_unusable(self, summary: Summary, locator: Locator, faults: list[Fault]) -> None:
        tally = summary.tally
        if faults and self.options.on_bad_rows == "error":
            hint = (
                " If each row holds the action that led to its observation, pass "
                "--shift action=1 --shift reward=1."
            )
            raise locator.refusal(faults, tally.bad_rows, hint * (tally.signs.blank_firsts > 0))
        if faults and not tally.returns.count:
            raise InputError(
                f"{self.name}: every episode has a bad row, so nothing is left. "
                f"The first is {locator.describe(min(faults))}."
            )
        if not tally.transitions:
            raise InputError(
                f"{self.name}: no row has both an action and a next observation. "
                "If each row is a whole decision, pass --one-step."
                + " A row that --where leaves out cuts its episode, so if it belongs to another, "
                "name the episodes with --column episode=NAME." * bool(self.options.where)
            )
        if tally.crowded_steps or 4 * tally.duplicate_steps.count > tally.rows:
            raise InputError(
                f"{locator.place(tally.duplicate_steps.first_row)}: a duplicate step, one of "
                f"{tally.duplicate_steps.count:,} in {tally.rows:,} rows. If different episodes "
                "share an id, name all the columns that tell them apart with --column episode=A,B. "
                "To go by file order and not by step, pass --column step= with no name."
            )
        if tally.group_changes.count and tally.returns.count - self._cuts(summary) > 1:
            raise InputError(
                f"{locator.place(tally.group_changes.first_row)}: the group "
                f"({listing(self.layout.side.group)}) changes within an episode, as it does in "
                f"{tally.group_changes.count:,} of {tally.rows:,} rows. A group holds whole "
                "episodes, such as all of one user's. Name another with --column group=NAME, or "
                "end episodes with their group by adding it to --column episode=NAME."
            )
        if "weight" in self.layout.roles and not summary.weight_sum:
            raise InputError(f"{self.name}: every weight in {self.layout.roles['weight'][0]} is 0.")

    def _action_space(self, vocabulary: Vocabulary, summary: Summary) -> ActionSpace:
        if vocabulary.choices:
            return space_of_choices(vocabulary.choices)
        if vocabulary.candidates and self.layout.candidates:
            return candidate_set(vocabulary.candidates, self.layout.candidates, summary.offered)
        fields, seen = self.layout.action, summary.statistics.action
        shape = fields[0].shape if len(fields) == 1 else (self.layout.action_size,)
        space = Continuous(shape, seen.low, seen.high)
        if self.declared.action_bounds and len(self.declared.action_bounds[0]) == space.size:
            space = space.with_bounds(*self.declared.action_bounds)
        return mixed_space(space, vocabulary.mixed, summary.ranges) if vocabulary.mixed else space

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
        layout, options = self.layout, self.options
        if self._reads_files_as_one():
            yield (
                f"Nothing parts the {len(self.files.files):,} files, so episodes run on from one "
                "into the next. If they end with their files, pass --episode-per-file. Otherwise "
                "--no-episode-per-file ends this warning."
            )
        yield from checks.episode_end_warnings(tally, options, layout.roles)
        found_streams = "episode" in options.columns.keys() - self._given.columns.keys()
        yield from checks.continuity_warnings(
            checks.unexpected(tally, layout, found_streams), locator
        )
        yield from checks.value_warnings(summary, layout, locator)
        yield from checks.shape_warnings(summary, layout)
        yield from checks.many_label_warnings(actions, layout)
        if isinstance(actions, Continuous):
            yield from checks.bounds_warnings(summary.statistics.action, actions, "the file")
            values = set().union(*(seen for run in runs for seen in run.decoded.action_values))
            yield from checks.whole_action_warnings(values, summary, layout, actions)

    def _reads_files_as_one(self) -> bool:
        roles, options = self.layout.roles, self.options
        marks = {"next_obs", "start", "step"}
        if not (ids := roles.get("episode")) or not all(map(is_stream_id, ids)):
            marks |= {"episode", "terminated", "truncated", "done"}
        runs_on = "time" in roles and self._came_in_order
        is_told = options.episode_per_file is not None or options.one_step or options.time_limit
        return len(self.files.files) > 1 and not (marks & roles.keys() or runs_on or is_told)


def _fences(name: str, spikes: list[Spikes]) -> Fences:
    """Observations keep room on both sides, for real values that the log happens to lack."""
    room = float(name == "obs")
    return tuple(
        (
            each.entry,
            each.low - room * (each.high - each.low),
            each.high + room * (each.high - each.low),
        )
        for each in spikes
    )
