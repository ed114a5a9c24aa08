"""Adding files to a prepared log. Only they are read, with the files whose episodes they continue.

The new episodes get shards of their own. Those that go on are taken out of their old shards and
join them. Whatever would come out otherwise than from the whole log raises `NeedsWholeLog`.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offbeat.core.preprocessing import Fences
from offbeat.core.provenance import FileRows
from offbeat.core.spec import Moments
from offbeat.datasets.columns.rows import blanked, to_numpy, with_values
from offbeat.datasets.columns.vocabulary import Vocabulary, recode
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.dirty_values import Spikes, may_add_spikes
from offbeat.datasets.prepare.interpreting.findings import Finding
from offbeat.datasets.prepare.interpreting.reading import SAMPLE_ROWS
from offbeat.datasets.prepare.ledger import Ledger, remembered, shared_keys
from offbeat.datasets.prepare.numbering import episode_numbers, write_numbers
from offbeat.datasets.prepare.padding import Tails, find_tails
from offbeat.datasets.prepare.preparation import Preparation
from offbeat.datasets.prepare.sharding import SAMPLE_SIZE, ShardWriter, Summary
from offbeat.datasets.prepare.sorting import Sorter
from offbeat.datasets.prepare.staging import Locator, Piece, Run, pieces_in, stage
from offbeat.datasets.readers.base import SourceFile
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.retrying import side_by_side
from offbeat.datasets.storage.sources import Listing, file_rows
from offbeat.datasets.storage.store import PreparedStore, read_shard
from offbeat.runtime.engines import Placement
from offbeat.runtime.pipelines import map_items


class NeedsWholeLog(Exception):
    """Its message is the reason."""


class Extension(Preparation):
    """`base` holds the first of the files."""

    def __init__(
        self,
        base: PreparedStore,
        files: Listing,
        sources: tuple[str, ...],
        options: DataOptions,
        placement: Placement,
        batch: str,
    ) -> None:
        self._base, self._earlier = base, Ledger.loads(base.beside("ledger").read(), base.place)
        if self._earlier.obstacle:
            raise NeedsWholeLog(self._earlier.obstacle)
        super().__init__(files, sources, options, placement, batch)

    def _begin(self) -> None:
        earlier, files, base = self._earlier, self.files.files, self._base.manifest
        self._settled = earlier.settled
        self._read(self._pieces_of(files))
        is_alike = base.accounting.transitions >= SAMPLE_ROWS or (
            earlier.layout == self._layout_digest
        )
        pairs = list(zip(earlier.names, files, strict=False))
        is_renamed = any(label != file.label for (_, label), file in pairs)
        if not is_alike or (self.options.episode_per_file and is_renamed):
            raise NeedsWholeLog("the new files change how the first are read")
        names = {name: file.name for (name, _), file in pairs}  # as they are typed this time
        for run in earlier.runs:
            run.files[:] = [(names[name], rows) for name, rows in run.files]
            run.decoded.layout = self.layout
            if run.decoded.offers and self.layout.candidates:
                run.decoded.offers.layout = self.layout.candidates
        self.pieces = list(self._pieces_of(files[base.files :]))

    def _pieces_of(self, files: Iterable[SourceFile]) -> Iterator[Piece]:
        for file in files:
            yield from pieces_in(replace(self.files, files=[file]), self._given)

    def _check(self, found: Iterable[Finding], may_change: bool = False) -> None:
        found = list(found) if self.options.rules > 1 else []
        if any(finding.is_settled for finding in found):
            raise NeedsWholeLog("a check has found that it is to be read otherwise")
        super()._check(found)

    def _staged(self, out: Place, scratch: Place) -> list[Run]:
        self._new = super()._staged(out, scratch)
        return [*self._earlier.runs, *self._new]

    def _tails(self, runs: list[Run], locator: Locator) -> Tails:
        return find_tails(self._new, locator, self._earlier.tails)

    def _formats(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._base.manifest.formats, *super()._formats())))

    def _spikes(self, runs: list[Run], vocabulary: Vocabulary) -> dict[str, list[Spikes]]:
        columns, known = self._spiky_fields(vocabulary), self._base.manifest.statistics
        before = self._vocabulary(self._earlier.runs)
        if (bool(before.choices), before.mixed, before.candidates) != (
            bool(vocabulary.choices),
            vocabulary.mixed,
            vocabulary.candidates,
        ):
            raise NeedsWholeLog("its actions or its candidates' categories have changed")
        self._recodings = _recodings(before, vocabulary)
        for name, fields in columns.items():
            if fields and may_add_spikes(self._new, name, fields, getattr(known, name)):
                raise NeedsWholeLog("the new files hold values far beyond the earlier ones")
        return {name: [] for name in columns}

    def _drop_placeholder_labels(self, vocabulary: Vocabulary, summary: Summary) -> None:
        if self._choices_without_placeholders(vocabulary, summary):
            raise NeedsWholeLog("some of its actions are only placeholders")

    def _keys_of(self, run: Run, out: Place) -> Place:
        is_earlier = run.place.basename.startswith("_")
        return out / run.place.basename if is_earlier else super()._keys_of(run, out)

    def _file_rows(self, locator: Locator, summary: Summary) -> tuple[FileRows, ...]:
        named = {file.name: file for file in self.files.files}
        counts = np.diff([*locator.file_first_rows, locator.rows]).tolist()
        rows = list(
            zip(locator.file_names, counts, np.asarray(summary.places).tolist(), strict=True)
        )
        known = self._base.manifest.file_rows
        earlier = [
            replace(old, path=absolute_name(name), places=places[0], first_places=places[1])
            for old, (name, _, places) in zip(known, rows, strict=False)
        ]
        return *earlier, *(file_rows(named[name], *rest) for name, *rest in rows[len(known) :])

    def _write_shards(
        self,
        runs: list[Run],
        locator: Locator,
        vocabulary: Vocabulary,
        fences: dict[str, Fences],
        out: Place,
        scratch: Place,
    ) -> Summary:
        if not self._new:
            raise NeedsWholeLog("the new files have no rows")
        sorter = self._sorter(locator, vocabulary, fences)
        again, their_firsts = self._continued(locator, out, scratch)
        as_they_were, moved = Summary(), np.zeros(0, np.uint64)
        if again:
            as_they_were, moved = self._alone(sorter, again, their_firsts, scratch / "earlier")
        firsts = [*their_firsts, *locator.run_first_rows[-len(self._new) :]]
        writer, dropped = sorter.sorted([*again, *self._new], firsts, out, scratch)
        added = Summary()
        added.tally.dropped = dropped
        new_parts = []
        for part in sorter.shards(writer):
            added.absorb(part)
            new_parts += [part] * bool(part.shards)
        parts = [*self._carried_over(writer, moved), *new_parts]

        total, rows = Summary(), sum(part.shards[0].transitions + 1 for part in parts)
        for part in parts:
            kept = remembered(part, (part.shards[0].transitions + 1) / rows, not self._parts)
            self._parts.append(kept)
            total.absorb(kept)
        total.return_sample = np.concatenate([part.return_sample for part in self._parts])
        total.tally += (self._earlier.counts + added.tally).counts_without(as_they_were.tally)
        total.places = np.zeros((len(locator.file_names), 2), np.uint64)
        for at, known in enumerate(self._base.manifest.file_rows):
            total.places[at] = known.places, known.first_places
        total.places = total.places + added.places - as_they_were.places
        return total

    def _continued(
        self, locator: Locator, out: Place, scratch: Place
    ) -> tuple[list[Run], list[int]]:
        """Earlier files, read again with only the rows of episodes that go on. Their first rows."""
        earlier_rows = self._base.manifest.accounting.rows
        keys, rows, self._counter = np.zeros(0, np.uint64), list[int](), self._earlier.counter
        if counter := self._counter:  # the log has no ids, so only its last episode can go on
            last, start = counter.episodes - 1, counter.last_start
            counter.go_through(self._new)
            if counter.first_out_of_order is not None:
                raise NeedsWholeLog("its rows are put in order across files")
            if episode_numbers(self._new[0])[0] == last:
                rows = [start, *(at for at in locator.file_first_rows if start < at < earlier_rows)]
        else:
            later = [self._keys_of(run, out) for run in self._new]
            for run, first in zip(self._earlier.runs, locator.run_first_rows, strict=False):
                run.place.share_with(self._keys_of(run, out))
                for found, own_rows in shared_keys(run.place, later):
                    keys, rows = np.union1d(keys, found), [*rows, *(first + own_rows).tolist()]
        numbers = sorted({bisect_right(locator.file_first_rows, row) - 1 for row in rows})
        named = {file.name: file for file in self.files.files}
        files = [named[locator.file_names[number]] for number in numbers]
        tasks = [(-1 - at, list(self._pieces_of([file]))) for at, file in enumerate(files)]
        on_ray = self._on_ray(sum(piece.part.size for _, pieces in tasks for piece in pieces))
        staged = map_items(partial(stage, self.layout, scratch), tasks, on_ray=on_ray)
        again, firsts = [], []
        for number, runs in zip(numbers, staged, strict=True):
            first = locator.file_first_rows[number]
            for run in runs:
                table = run.read()
                if counter:
                    goes_on = first + np.arange(run.rows) >= start
                    write_numbers(run, np.full(run.rows, last))
                else:
                    goes_on = np.isin(to_numpy(table["key"]), keys)
                run.place.write_table(blanked(table, ~goes_on))
                again.append(run)
                firsts.append(first)
                first += run.rows
        return again, firsts

    def _alone(
        self, sorter: Sorter, runs: Sequence[Run], firsts: Sequence[int], folder: Place
    ) -> tuple[Summary, np.ndarray]:
        """What these rows gave the base, and their episodes' hashes in its shards."""
        folder.make_folder()
        copies = [replace(run, place=folder / run.place.basename) for run in runs]
        for run, copy in zip(runs, copies, strict=True):
            run.place.share_with(copy.place)
            if self._counter:
                write_numbers(copy, episode_numbers(run))
        writer, dropped = sorter.sorted(copies, firsts, folder, folder)
        total = Summary()
        total.tally.dropped = dropped
        for part in sorter.shards(writer):
            total.absorb(part)
        episodes = [np.unique(_episodes_in(folder / shard.file)) for shard in total.shards]
        return total, np.concatenate([np.zeros(0, np.uint64), *episodes])

    def _carried_over(self, writer: ShardWriter, moved: np.ndarray) -> list[Summary]:
        """The base's shards, without the `moved` episodes and in the new codes."""
        parts, store = self._earlier.shards, self._base.place
        changed = [
            at
            for at, part in enumerate(parts)
            if self._recodings
            or (len(moved) and np.isin(_episodes_in(store / part.shards[0].file), moved).any())
        ]
        is_cut = [False, *(part.shards[0].goes_on for part in parts)]
        if len(moved) and any(is_cut[at] or is_cut[at + 1] for at in changed):
            raise NeedsWholeLog("the new files continue an episode that is longer than a shard")
        rewrite = partial(
            _rewritten, writer, store, moved, self._recodings, bool(self.layout.side.group)
        )
        tasks = [(len(writer.buckets) + at, parts[at]) for at in changed]
        on_ray = self._on_ray(sum(part.shards[0].bytes for _, part in tasks))
        anew = dict(zip(changed, map_items(rewrite, tasks, on_ray=on_ray), strict=True))
        names = [part.shards[0].file for at, part in enumerate(parts) if at not in anew]
        side_by_side(lambda name: (store / name).share_with(writer.out / name), names)
        return [kept for at, part in enumerate(parts) if (kept := anew.get(at, part)).shards]


_Recodings = dict[tuple[str, int], tuple[Sequence[object], Sequence[object]]]  # by column and entry


def _recodings(before: Vocabulary, now: Vocabulary) -> _Recodings:
    old, new = before.observations.vocabularies, now.observations.vocabularies
    pairs: _Recodings = {("obs", at): (old[at], new[at]) for at in old}
    for at, (was, choice) in enumerate(zip(before.choices, now.choices, strict=True)):
        pairs["action", at] = was.labels, choice.labels
    return {key: (was, words) for key, (was, words) in pairs.items() if words[: len(was)] != was}


def _episodes_in(shard: Place) -> np.ndarray:
    with shard.reader() as file:
        return to_numpy(pq.read_table(file, columns=["episode"], use_threads=False)["episode"])


def _rewritten(
    writer: ShardWriter,
    store: Place,
    moved: np.ndarray,
    recodings: _Recodings,
    has_groups: bool,
    task: tuple[int, Summary],
) -> Summary:
    number, old = task
    shard = read_shard(store / old.shards[0].file, ids=True).combine_chunks()
    returns, sample = old.tally.returns, old.return_sample
    if (is_moved := np.isin(to_numpy(shard["episode"]), moved)).any():
        shard = shard.filter(pa.array(~is_moved))
        if not len(shard):
            return Summary()
        begins = np.flatnonzero(to_numpy(shard["step"]) == 0)
        sample = np.add.reduceat(to_numpy(shard["reward"]), begins)
        returns = Moments.of(sample)
    for (name, entry), labels in recodings.items():
        for column in {name, f"next_{name}"} & set(shard.column_names):
            values = to_numpy(shard[column]).copy()
            codes = values.reshape(len(values), -1)
            codes[:, entry] = recode(codes[:, entry], *labels)  # type: ignore[arg-type]
            shard = with_values(shard, **{column: values})
    summary = writer.written(shard, number, has_groups)
    summary.tally.returns, summary.return_sample = returns, sample[:SAMPLE_SIZE]
    summary.outliers = old.outliers
    return summary
