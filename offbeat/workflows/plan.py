"""A sweep's file, and the jobs that it stands for."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from offbeat.algos.auto import Auto
from offbeat.algos.registry import setting_names
from offbeat.core.settings import Settings, flattened
from offbeat.errors import InputError, SettingError
from offbeat.learners.stack import shape_of
from offbeat.training.config.job import Job
from offbeat.training.config.job_files import with_overrides
from offbeat.training.config.secrets import resolved, without_secrets
from offbeat.training.fitted import check_options, is_fitted
from offbeat.workflows.selection import SelectSettings

DEFAULT_HOLDOUT = 0.2
LOOSE_KEYS = ("grid", "random", "samples")  # of `sweep`, which may also stand at the top
_MOST_MEMBERS = 10_000
_FOR_ALL = (
    "out",
    "resume",
    "engine",
    "address",
    "runtime_env",
    "data",
    "holdout",
    "holdout_after",
    "split_seed",
    "mlflow",
)


class Range(Settings):
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None

    @pydantic.model_validator(mode="after")
    def _is_one_range(self) -> Self:
        if (self.uniform is None) == (self.log_uniform is None):
            raise SettingError((), "give uniform or log_uniform, as [low, high].")
        return self

    def draw(self, random: np.random.Generator) -> float:
        low, high = self.uniform or np.log(self.log_uniform or ())
        value = low + (high - low) * random.random()
        return float(f"{value if self.uniform else math.exp(value):.4g}")


def _grids(value: Any) -> Any:
    grids = [value] if isinstance(value, Mapping) else value
    if not isinstance(grids, list | tuple) or not all(isinstance(g, Mapping) for g in grids):
        raise SettingError((), "it maps settings to lists of values, or is a list of such maps.")
    return [{k: v if isinstance(v, list) else [v] for k, v in flattened(g).items()} for g in grids]


def _distributions(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        key: Range(**each) if isinstance(each, Mapping) else each for key, each in value.items()
    }


class SweepSettings(Settings):
    grid: Annotated[tuple[dict[str, list[Any]], ...], BeforeValidator(_grids)] = ()
    random: Annotated[dict[str, list[Any] | Range], BeforeValidator(_distributions)] = Field(
        default_factory=dict
    )
    samples: PositiveInt = 8  # draws of `random`, for each point of the grid
    seed: NonNegativeInt = 0
    stack: PositiveInt = 16  # the most members that train as one model

    @pydantic.model_validator(mode="after")
    def _varies_something(self) -> Self:
        if not any(self.grid) and not self.random:
            raise SettingError((), "say what to vary, under sweep.grid or sweep.random.")
        groups: list[Mapping[str, Any]] = [*self.grid, self.random]
        for key, values in (pair for each in groups for pair in each.items()):
            if key.partition(".")[0] in _FOR_ALL:
                raise SettingError((key,), "all members share it, so it cannot be swept.")
            if values == []:
                raise SettingError((key,), "it has no values.")
        points = sum(math.prod(map(len, grid.values())) for grid in self.grid or [{}])
        if (count := points * (self.samples if self.random else 1)) > _MOST_MEMBERS:
            raise SettingError((), f"it has {count:,} members; the limit is {_MOST_MEMBERS:,}.")
        return self

    def points(self) -> Iterator[dict[str, Any]]:
        random = np.random.default_rng(self.seed)
        draws = [
            {
                key: each.draw(random)
                if isinstance(each, Range)
                else each[random.integers(len(each))]
                for key, each in self.random.items()
            }
            for _ in range(self.samples if self.random else 1)
        ]
        for grid in self.grid or [{}]:
            for values, draw in product(product(*grid.values()), draws):
                yield dict(zip(grid, values, strict=True)) | draw


class ChainedSelect(SelectSettings):
    require_better: bool = False


class ChainedExport(Settings):
    format: Literal["onnx", "pt2"] = "onnx"
    out: Path | None = None  # by default, in the sweep's folder


class Stages(Settings):
    """The keys that a sweep's file has besides a job's."""

    prepare: str | None = None
    sweep: SweepSettings
    select: ChainedSelect | None = None
    export: ChainedExport | None = None

    @pydantic.model_validator(mode="after")
    def _export_needs_a_choice(self) -> Self:
        if self.export and not self.select:
            raise SettingError(("export",), "it needs select, to say which policy.")
        return self


@dataclass(frozen=True)
class Member:
    name: str
    varied: dict[str, Any]
    job: Job


@dataclass(frozen=True)
class Plan:
    stages: Stages
    members: list[Member]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        resolved({key: value for key, value in settings.items() if key != "data"})  # only to check
        is_timed = any(
            k.endswith("holdout_after") and v is not None for k, v in flattened(settings).items()
        )
        base = {"holdout": 0.0 if is_timed else DEFAULT_HOLDOUT, **settings}
        own = {key: base.pop(key) for key in Stages.model_fields if key in base}
        for key in ("select", "export"):  # the bare key asks for the defaults
            if key in own and own[key] in (None, True, False):
                own[key] = None if own[key] is False else {}
        loose = {key: base.pop(key) for key in LOOSE_KEYS if key in base}
        inner = own.get("sweep") or {}
        own["sweep"] = {**inner, **loose} if isinstance(inner, Mapping) else inner
        stages = Stages(**own)
        if not base.get("out"):
            raise SettingError(("out",), "name the sweep's folder with --out.")
        if base.get("data_seed") is None:
            base["data_seed"] = base.get("seed", 0)
        return cls(stages, _members(base, stages.sweep))

    def cohorts(self) -> list[list[Member]]:
        """Members that can train as one model on one stream, the largest groups first."""
        groups: dict[Any, list[Member]] = {}
        for member in self.members:
            job = member.job
            shared = _identity(job, but=("algo", "seed", "out"))
            alone = member.name if job.learners or job.profile or is_fitted(job) else None
            groups.setdefault((shape_of(job.algo), shared, alone), []).append(member)
        most = self.stages.sweep.stack
        cut = [each[at : at + most] for each in groups.values() for at in range(0, len(each), most)]
        return sorted(cut, key=len, reverse=True)


def _identity(job: Job, but: tuple[str, ...] = ()) -> str:
    settings = {key: value for key, value in job.to_dict().items() if key not in but}
    extensions = [each.identity() for each in (*job.callbacks, *job.prelearner.transforms)]
    return json.dumps([settings, extensions])


def _members(base: dict[str, Any], sweep: SweepSettings) -> list[Member]:
    """A setting that only some of the algorithms have applies to those."""
    points = list(sweep.points())
    whole = [with_overrides(base, point) for point in points]
    names = [setting_names(each.get("algo")) for each in whole]
    members: dict[str, Member] = {}
    for point, settings, known in zip(points, whole, names, strict=True):
        foreign = set().union(*names) - known
        if isinstance(algo := settings.get("algo"), Mapping):
            settings["algo"] = {key: value for key, value in algo.items() if key not in foreign}
        varied = {
            k: v for k, v in point.items() if k.removeprefix("algo.") not in foreign or "." not in k
        }
        try:
            job = Job(**settings)
            check_options(job)
            if isinstance(job.algo, Auto):
                problem = "name one with --algo, or in the grid. auto is for `offbeat train`."
                raise SettingError(("algo",), problem)
        except InputError as error:
            shown = json.dumps(without_secrets(varied))
            raise InputError(f"In the member with {shown}: {error}") from None
        assert job.out is not None
        name = f"{len(members):03d}-{job.algo.name}"
        own: dict[str, Any] = {"out": job.out.absolute() / name, "resume": True, "ui": None}
        if job.mlflow.register_as:
            problem = (
                "a sweep has many policies. Register one with `offbeat sync RUN --register NAME`."
            )
            raise SettingError(("mlflow", "register_as"), problem)
        own["mlflow"] = job.mlflow.model_copy(update={"run_name": None})
        if folder := job.checkpoint.folder:
            own["checkpoint"] = job.checkpoint.model_copy(update={"folder": f"{folder}/{name}"})
        members.setdefault(_identity(job), Member(name, varied, job.model_copy(update=own)))
    return list(members.values())
