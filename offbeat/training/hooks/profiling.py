"""`--profile`: a trace of some updates, and which stage limits the job."""

import logging
import time
from typing import Any

from offbeat.training.callbacks import Callback, TrainerView

logger = logging.getLogger(__name__)

_WARM_UPDATES, _TRACED_UPDATES = 420, 20
_STARVED = 0.1  # the share of the time spent waiting from which the readers are the limit


class Profile(Callback):
    def __init__(self) -> None:
        self._has_traced = False
        self._seconds = self._waited = self._rows = 0.0

    def before_iteration(self, trainer: TrainerView) -> None:
        """The updates done here count towards the iteration, so the weights are as without."""
        if self._has_traced:
            return
        self._has_traced = True
        room = trainer.job.dataset_num_iters_per_learner
        if last := trainer.engine.rules.last_update:
            room = max(min(room, last - trainer.updates), 1)
        traced = min(_TRACED_UPDATES, room)
        if warm := min(_WARM_UPDATES, room - traced):
            trainer.update(warm)
        trainer.group.start_trace()
        trainer.engine.advance(traced, at_once=True)
        (trainer.folder.path / "trace.json").write_bytes(trainer.group.take_trace())

    def after_result(self, trainer: TrainerView, result: dict[str, float]) -> None:
        if result["iteration"] == 2:  # the first was slowed by the trace
            self._seconds = self._waited = self._rows = 0.0
        rows = result["num_rows_trained"]
        updates = rows / (trainer.job.batch_size * trainer.group.size)
        seconds = updates / result["updates_per_second"]
        self._seconds, self._rows = self._seconds + seconds, self._rows + rows
        self._waited += seconds * result["data_wait_share"]

    def on_close(self, trainer: TrainerView) -> None:
        if trainer.status != "finished" or not self._rows:
            return
        found = self._findings(trainer)
        trainer.folder.write_json(trainer.folder.path / "profile.json", found)
        rates = found["rows_per_second"]
        logger.info(
            "The job is limited by %s. It waited for batches %.1f%% of the time. Rows a second: "
            "reading %s and pre-learning %s on each core, learning %s. The trace is %s.",
            *(found["limited_by"], 100 * found["data_wait_share"]),
            *(f"{rate:,.0f}" for rate in rates.values()),
            trainer.folder.path / "trace.json",
        )

    def _findings(self, trainer: TrainerView) -> dict[str, Any]:
        stream = trainer.engine.streams[0]
        block, started = stream.blocks[0], time.perf_counter()
        episodes, read = block.load(), time.perf_counter()
        stream.prelearner(episodes)
        rates = {
            "reading": block.transitions / (read - started),
            "pre-learning": block.transitions / (time.perf_counter() - read),
        }
        waiting = self._waited / self._seconds
        is_starved = waiting > _STARVED and not stream.resident
        return {
            "limited_by": min(rates, key=rates.__getitem__) if is_starved else "learning",
            "data_wait_share": waiting,
            "resident": stream.resident,
            "rows_per_second": rates | {"learning": self._rows / (self._seconds - self._waited)},
        }
