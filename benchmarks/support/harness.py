"""`offbeat train` as a real process that can be watched, signalled and damaged."""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from offbeat.runtime.processes import end_processes, is_alive

ROOT = Path(__file__).parents[2]


class RunningJob:
    """Started in a session of its own, as a shell or a scheduler would start it."""

    def __init__(self, *arguments: object, out: Path, env: Mapping[str, str] | None = None) -> None:
        self.out, self._log = out, out.with_name(f"{out.name}-{time.monotonic_ns()}.log")
        out.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "offbeat", "train", *map(str, arguments), "--out", str(out)],
                cwd=out.parent,
                env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.seen: set[psutil.Process] = set()

    @property
    def output(self) -> str:
        return self._log.read_text()

    @property
    def result(self) -> dict[str, Any]:
        return json.loads((self.out / "result.json").read_text())

    def rows(self) -> list[dict[str, str]]:
        with suppress(FileNotFoundError), (self.out / "progress.txt").open() as file:
            return list(csv.DictReader(file, delimiter="\t"))
        return []

    def checkpoints(self) -> list[Path]:
        return sorted((self.out / "checkpoints").glob("update-*"))

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            self.seen.update(self.process.children(recursive=True))
        return sorted(filter(is_alive, self.seen), key=lambda process: process.pid)

    def wait_until(
        self, condition: Callable[[], object], seconds: float = 180, pause: float = 0.1
    ) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None and not condition():
                raise ChildProcessError(f"The job ended early:\n{self.output}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job hangs:\n{self.output}")
            if pause >= 0.1:
                self.descendants()
            time.sleep(pause)
        self.descendants()

    def wait(self, seconds: float = 300) -> int:
        self.wait_until(lambda: self.process.poll() is not None, seconds)
        return int(self.process.returncode)

    def leftovers(self, grace: float = 0) -> list[psutil.Process]:
        """The job's processes that are still there `grace` seconds from now."""
        deadline = time.monotonic() + grace
        while self.descendants() and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.descendants()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        end_processes([*self.descendants(), self.process])
        self.process.wait()


def titled(processes: list[psutil.Process], title: str) -> list[psutil.Process]:
    """Ray titles a worker with what it is running, such as ray::LearnerWorker."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if " ".join(process.cmdline()).startswith(title) else []
    return found
