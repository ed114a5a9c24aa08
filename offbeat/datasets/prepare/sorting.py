"""The rounds of tasks that take decoded runs to shards."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.vocabulary import Vocabulary
from offbeat.datasets.prepare.buckets import plan_buckets, scatter
from offbeat.datasets.prepare.editing import BY_WHERE
from offbeat.datasets.prepare.seams import edit_cut_buckets, find_seams, sort_cut_bucket
from offbeat.datasets.prepare.sharding import ShardWriter, Summary
from offbeat.datasets.prepare.staging import Run
from offbeat.datasets.storage.places import Place
from offbeat.runtime.pipelines import map_items


@dataclass
class Sorter:
    layout: ColumnLayout
    vocabulary: Vocabulary
    writing: dict[str, Any]  # the settings of a `ShardWriter`
    shard_bytes: int
    is_for_ray: Callable[[int], bool]  # by the bytes
    on_ray: bool = field(default=False, init=False)

    def sorted(
        self, runs: Sequence[Run], first_rows: Sequence[int], out: Place, scratch: Place
    ) -> tuple[ShardWriter, Counter[str]]:
        """What writes the shards, and the rows dropped so far. The runs' files are used up."""
        layout, rows = self.layout, sum(run.rows for run in runs)
        row_bytes, has_steps = layout.row_bytes, self.writing["has_steps"]
        if layout.candidates:
            count = sum(run.decoded.offers.count for run in runs if run.decoded.offers)
            row_bytes += count * layout.candidates.item_bytes // rows
        self.on_ray = self.is_for_ray(rows * row_bytes)
        each = partial(map_items, on_ray=self.on_ray)
        bucket_rows = max(1, self.shard_bytes // row_bytes)
        buckets = plan_buckets(runs, first_rows, bucket_rows, steps_restart=has_steps)
        spilling = list(zip(runs, first_rows, buckets.spills, strict=True))
        gone = sum(each(partial(scatter, buckets, self.vocabulary), spilling))
        cut = [bucket for bucket in range(len(buckets)) if buckets.is_cut(bucket)]
        list(each(partial(sort_cut_bucket, buckets, has_steps, scratch), cut))
        dropped = Counter({BY_WHERE: gone}) + edit_cut_buckets(scratch, cut, self.writing["edits"])
        return ShardWriter(buckets, scratch=scratch, out=out, **self.writing), dropped

    def shards(self, writer: ShardWriter) -> Iterator[Summary]:
        numbers = range(len(writer.buckets))
        seams = find_seams(writer.scratch, filter(writer.buckets.is_cut, numbers))
        return map_items(writer, [(n, seams.get(n)) for n in numbers], on_ray=self.on_ray)
