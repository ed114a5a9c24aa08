"""Progress for people: a bar on a terminal, plain lines in a log."""

import sys
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class ProgressDisplay:
    """Writes to standard error, which leaves standard output for results."""

    def __init__(self, total: int | None, done: int = 0) -> None:
        self._total = total
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            self._bar = Progress(
                BarColumn(bar_width=24),
                MofNCompleteColumn(),
                TimeRemainingColumn(elapsed_when_finished=True),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def show(self, result: Mapping[str, float]) -> None:
        figures = [f"{result['updates_per_second']:,.0f} updates/s"]
        if "evaluation/return_mean" in result:
            figures.append(f"return {result['evaluation/return_mean']:,.1f}")
        if "held_out/action_agreement" in result:
            figures.append(f"held-out agreement {result['held_out/action_agreement']:.0%}")
        losses = [f"{n} {v:.4g}" for n, v in result.items() if n.endswith("_loss") and "/" not in n]
        if self._bar:
            description = "  ".join(figures + losses[-1:])
            self._bar.update(self._task, completed=result["updates"], description=description)
            return
        waiting = f"waiting for data {result['data_wait_share']:.1%}"
        place = f"update {result['updates']:,}" + (f"/{self._total:,}" if self._total else "")
        print("  ".join([place, *figures, waiting, *losses]), file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
