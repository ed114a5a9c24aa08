"""The folder that a job leaves behind."""

import json
import time
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from offbeat.errors import InputError


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file = path / "job.yaml"
        self.progress_file = path / "progress.txt"
        self.policy = path / "policy"
        self.result_file = path / "result.json"

    def refuse_if_used(self) -> None:
        if self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir())):
            raise self._taken()

    def claim(self, job_yaml: str) -> None:
        """Create the folder. Of two jobs that race for it, one is refused."""
        self.refuse_if_used()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.job_file.open("x", encoding="utf-8") as file:
                file.write(job_yaml)
        except FileExistsError:
            raise self._taken() from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be created: {error.strerror}.") from None

    def write_result(self, result: Mapping[str, Any]) -> None:
        draft = self.path / ".result.json.partial"
        draft.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.result_file)

    def _taken(self) -> InputError:
        return InputError(
            f"{self.path}: it already exists, and a run is never overwritten. Choose another --out."
        )


def fresh_run_path(algorithm: str) -> Path:
    stem = f"{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
