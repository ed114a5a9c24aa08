"""The folder that a job leaves behind."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from offbeat.errors import InputError
from offbeat.policy.policy import Policy
from offbeat.tracking.run_files import RunFiles, write_whole
from offbeat.training.config.job_files import JOB_HEADER

logger = logging.getLogger(__name__)


class RunFolder(RunFiles):
    def refuse_if_used(self, resume: bool) -> None:
        if resume and self._is_a_run():
            return
        if self.path.is_file() or (self.path.is_dir() and self._contents()):
            advice = "Choose another --out" + ", or pass --resume" * self._is_a_run()
            raise InputError(f"{self.path}: it already exists, and is never overwritten. {advice}.")

    @contextmanager
    def held(self, resume: bool) -> Iterator[None]:
        """Keep other jobs out. The system lifts the lock if this process dies."""
        created = not self.path.exists()
        lock = FileLock(self.lock_file, blocking=False, thread_local=False)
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

    @property
    def settings_file(self) -> Path:
        return self.job_file

    def begin(self, settings_yaml: str) -> None:
        """What an earlier attempt concluded no longer holds."""
        write_whole(self.settings_file, JOB_HEADER + settings_yaml.encode())
        for file in (self.result_file, self.evaluation_file, self.explanation_file):
            file.unlink(missing_ok=True)

    def write_result(self, result: dict[str, Any]) -> None:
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

    def _is_a_run(self) -> bool:
        """A folder of the user's may hold a job.yaml too."""
        with suppress(OSError):
            is_marked = self.settings_file.read_bytes().startswith(JOB_HEADER)
            return is_marked or any(self.checkpoints.glob("update-*"))
        return False

    def _contents(self) -> list[Path]:
        """Without the lock, and drafts that a killed job left."""
        ours = (self.lock_file.name, f".{self.settings_file.name}")
        return [each for each in self.path.iterdir() if not each.name.startswith(ours)]


def fresh_run_path(algorithm: str) -> Path:
    stem = f"{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
