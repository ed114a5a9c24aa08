"""The files of a run's or a sweep's folder. Every other record is made from them."""

import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from offbeat.core.distributions import Distributions
from offbeat.core.documents import DocumentFormat, Format
from offbeat.core.provenance import FileRows, Holdout
from offbeat.errors import InputError
from offbeat.tracking.choice import Choice


@dataclass(frozen=True)
class DatasetRecord:
    name: str
    source: str
    digest: str
    accounting: dict[str, Any]
    decisions: str = ""  # a digest that leaves out the rewards
    sources: tuple[str, ...] = ()
    files: tuple[FileRows, ...] = ()
    holdout: Holdout = field(default_factory=Holdout)
    reward: str | None = None  # the column's name


@dataclass(frozen=True)
class ActionShares:
    """One part of the action: how often the log and the policy take each value or bin."""

    name: str
    labels: tuple[str, ...]
    logged: tuple[float, ...]
    learned: tuple[float, ...]


@dataclass(frozen=True)
class Facts:
    """What a job knew besides its settings."""

    versions: dict[str, str]
    datasets: tuple[DatasetRecord, ...]
    description: tuple[str, ...]
    warnings: tuple[str, ...]
    logged_return_mean: float | None
    actions: tuple[ActionShares, ...] = ()
    # The logs of the runs that it started from, to any depth. Version 1 did not record them.
    ancestors: tuple[DatasetRecord, ...] | None = None
    lost_ancestors: tuple[str, ...] = ()  # those that left no record


@dataclass(frozen=True)
class Link:
    """Where the run is in MLflow. Its URI has no credentials."""

    tracking_uri: str | None = None
    run_id: str | None = None
    experiment_id: str | None = None
    model_uri: str | None = None
    model_of: str | None = None  # the checksum of the policy that the model holds
    registered: dict[str, str] = field(default_factory=dict)  # name -> version

    def entries(self) -> dict[str, str | None]:
        """For result.json."""
        return {
            f"mlflow_{key}": getattr(self, key) for key in ("run_id", "tracking_uri", "model_uri")
        }


SWEEP_FORMAT = Format("offbeat sweep", 2, oldest=1)
EVALUATION_FORMAT = Format("offbeat evaluation", 2, oldest=1)
EXPLANATION_FORMAT = Format("offbeat explanation", 1)
_FACTS = DocumentFormat("offbeat run facts", 2, Facts, oldest=1)
_CHOICE = DocumentFormat("offbeat choice of algorithm", 1, Choice)
PROMOTION_FORMAT = Format("offbeat promotion", 1)
_DISTRIBUTIONS = DocumentFormat("offbeat distributions", 1, Distributions)
_LINK = DocumentFormat("offbeat MLflow link", 1, Link)


class RunFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_file, self.result_file = path / "job.yaml", path / "result.json"
        self.sweep_file, self.members_file = path / "sweep.yaml", path / "sweep.json"
        self.progress_file, self.scalars_file = path / "progress.txt", path / "scalars.txt"
        self.checkpoints, self.policy = path / "checkpoints", path / "policy"
        self.facts_file, self.mlflow_file = path / "facts.json", path / "mlflow.json"
        self.evaluation_file, self.report_file = path / "evaluation.json", path / "report.html"
        self.explanation_file = path / "explanation.json"
        self.distributions_file = path / "distributions.json"
        self.promotion_file = path / "promotion.json"
        self.choice_file, self.trials = path / "auto.json", path / "trials"
        self.tensorboard, self.lock_file = path / "tensorboard", path / ".lock"

    @classmethod
    def existing(cls, path: str | Path) -> "RunFiles":
        files = cls(Path(path).expanduser())
        if not (files.job_file.is_file() or files.is_sweep):
            raise InputError(f"{path}: this is no folder of a run or a sweep.")
        return files

    @property
    def is_sweep(self) -> bool:
        return self.sweep_file.is_file() and not self.progress_file.exists()

    @property
    def is_running(self) -> bool:
        with suppress(OSError):
            try:
                with FileLock(self.lock_file, blocking=False):
                    return False
            except Timeout:
                return True
        return False

    def members(self) -> list["RunFiles"]:
        return [RunFiles(file.parent) for file in sorted(self.path.glob("*/job.yaml"))]

    def settings(self) -> dict[str, Any]:
        file = self.sweep_file if self.is_sweep else self.job_file
        try:
            settings = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"{file}: it cannot be read: {error}") from None
        return settings if isinstance(settings, dict) else {}

    def result(self) -> dict[str, Any]:
        return _json(self.members_file, SWEEP_FORMAT) if self.is_sweep else _json(self.result_file)

    def evaluation(self) -> dict[str, Any]:
        return _json(self.evaluation_file, EVALUATION_FORMAT)

    def explanation(self) -> dict[str, Any]:
        return _json(self.explanation_file, EXPLANATION_FORMAT)

    def progress(self) -> list[dict[str, float]]:
        return ProgressFile(self.progress_file).numbers()

    def scalars(self) -> list[dict[str, float]]:
        """Those logged by hand, in the form of `progress`: a row has one of them and its step."""
        return ProgressFile(self.scalars_file).numbers()

    def facts(self) -> Facts | None:
        if not self.facts_file.exists():
            return None
        return _FACTS.loads(self.facts_file.read_bytes(), str(self.facts_file))

    def choice(self) -> Choice | None:
        if not self.choice_file.exists():
            return None
        return _CHOICE.loads(self.choice_file.read_bytes(), str(self.choice_file))

    def write_choice(self, choice: Choice) -> None:
        write_whole(self.choice_file, _CHOICE.dumps(choice))

    def distributions(self) -> Distributions | None:
        file = self.distributions_file
        return _DISTRIBUTIONS.loads(file.read_bytes(), str(file)) if file.exists() else None

    def write_distributions(self, distributions: Distributions) -> None:
        write_whole(self.distributions_file, _DISTRIBUTIONS.dumps(distributions))

    def link(self) -> Link:
        with suppress(OSError, InputError):
            return _LINK.loads(self.mlflow_file.read_bytes(), str(self.mlflow_file))
        return Link()

    def write_facts(self, facts: Facts) -> None:
        write_whole(self.facts_file, _FACTS.dumps(facts))

    def write_link(self, link: Link) -> None:
        write_whole(self.mlflow_file, _LINK.dumps(link))

    def write_json(self, file: Path, content: dict[str, Any]) -> None:
        write_whole(file, json.dumps(content, indent=2).encode() + b"\n")


def write_whole(file: Path, content: bytes) -> None:
    """Another process may be reading it."""
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(file)


def _json(file: Path, expected: Format | None = None) -> dict[str, Any]:
    try:
        document = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    if expected:
        expected.check(document, str(file))
    return document


class ProgressFile:
    """progress.txt: tab-separated, a row an iteration."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def append(self, result: Mapping[str, float]) -> None:
        row = {
            name: int(v) if isinstance(v, int) else f"{float(v):.9g}" for name, v in result.items()
        }
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite([*self.rows(), row])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            self._writer(file).writerow(row)

    def rewind(self, last: int, by: str = "iteration") -> None:
        """Forget what came after `last`, since it is going to be done again."""
        kept = [row for row in self.rows() if int(row[by]) <= last]
        self._columns = list(kept[0]) if kept else []
        if kept:
            self._rewrite(kept)
        else:
            self.path.unlink(missing_ok=True)

    def rows(self) -> list[dict[str, str]]:
        """Without a last line that a kill has cut short, or that is still being written."""
        try:
            text = self.path.read_bytes().decode()
        except FileNotFoundError:
            return []
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], ""), delimiter="\t"))

    def numbers(self) -> list[dict[str, float]]:
        return [{name: float(cell) for name, cell in row.items() if cell} for row in self.rows()]

    def _rewrite(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """A metric that first appears late gets a column, left empty in the earlier rows."""
        # A name is quoted only for the characters of the line ending that it is written with.
        csv.writer(header := io.StringIO(), delimiter="\t").writerow(self._columns)
        self._writer(text := io.StringIO()).writerows(rows)
        write_whole(self.path, f"{header.getvalue()[:-2]}\n{text.getvalue()}".encode())

    def _writer(self, file: Any) -> csv.DictWriter:
        return csv.DictWriter(file, self._columns, delimiter="\t", lineterminator="\n")
