"""The folder that a job leaves behind."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from offbeat.datasets.places import Place
from offbeat.errors import InputError
from offbeat.policy.policy import Policy

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file = path / "job.yaml"
        self.progress_file = path / "progress.txt"
        self.checkpoints = path / "checkpoints"
        self.policy = path / "policy"
        self.result_file = path / "result.json"
        self.mlflow_file = path / "mlflow.json"
        self._lock_file = path / ".lock"

    def refuse_if_used(self, resume: bool) -> None:
        if resume and self.job_file.is_file():
            return
        if self.path.is_file() or (self.path.is_dir() and self._contents()):
            advice = "Choose another --out" + (
                ", or pass --resume" if self.job_file.exists() else ""
            )
            raise InputError(f"{self.path}: it already exists, and is never overwritten. {advice}.")

    @contextmanager
    def held(self, resume: bool) -> Iterator[None]:
        """Keep other jobs out. The system lifts the lock if this process dies."""
        created = not self.path.exists()
        lock = FileLock(self._lock_file, blocking=False, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{self.path}: another job is already running in this folder."
            ) from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written: {error.strerror}.") from None
        try:
            self.refuse_if_used(resume)
            yield
        finally:
            if created and not self._contents():
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def write_job(self, job_yaml: str) -> None:
        Place.parse(self.job_file).write(job_yaml.encode())

    def write_json(self, file: Path, content: Mapping[str, Any]) -> None:
        Place.parse(file).write(json.dumps(content, indent=2).encode() + b"\n")

    def write_result(self, result: Mapping[str, Any]) -> None:
        try:
            self.write_json(self.result_file, result)
        except OSError as error:  # on a full disk, this must not hide what stopped the job
            logger.warning("Cannot write %s: %s.", self.result_file, error.strerror or error)

    def publish(self, policy: Policy) -> None:
        """Write the policy. One from before a resume stays until the new one is whole."""
        fresh = self.path / ".policy"
        shutil.rmtree(fresh, ignore_errors=True)
        policy.save(fresh)
        shutil.rmtree(self.policy, ignore_errors=True)
        fresh.rename(self.policy)

    def _contents(self) -> list[Path]:
        """Without the lock, and drafts that a killed job left."""
        ours = (self._lock_file.name, f".{self.job_file.name}")
        return [each for each in self.path.iterdir() if not each.name.startswith(ours)]


def fresh_run_path(algorithm: str) -> Path:
    stem = f"{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
