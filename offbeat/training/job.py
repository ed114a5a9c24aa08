"""Everything that defines a training job."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from offbeat.algos.base import Algorithm
from offbeat.algos.registry import from_settings, to_settings
from offbeat.datasets.offline_data import DEFAULT_MEMORY_BUDGET
from offbeat.datasets.options import DataOptions
from offbeat.datasets.places import public_uri
from offbeat.errors import SettingError
from offbeat.settings import Settings
from offbeat.training.job_files import dump_yaml, read_yaml, with_overrides


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    if isinstance(value, list | tuple) and all(isinstance(v, str | os.PathLike) for v in value):
        return tuple(map(os.fspath, value))
    return value


def _described_source(value: Any) -> Any:
    """Paths that hold from any folder, without credentials. Data in memory is only named."""
    if not isinstance(value, tuple):
        return f"<{type(value).__name__} in memory>"
    return [
        public_uri(path) if "://" in path else str(Path(path).expanduser().absolute())
        for path in value
    ]


def _algorithm(value: Any) -> Algorithm:
    if isinstance(value, Algorithm):
        return value
    return from_settings(value if isinstance(value, Mapping) else {"name": value})


Source = Annotated[
    Any, BeforeValidator(_source), PlainSerializer(_described_source, when_used="json")
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class MixedLog(DataOptions):
    source: Source
    weight: PositiveFloat = 1.0


class DataSettings(DataOptions):
    source: Source = ()
    mix: tuple[MixedLog, ...] = ()  # each takes the options here unless it sets its own

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if isinstance(self.source, tuple) and not self.source and not self.mix:
            raise SettingError((), "name the log to train on, as DATA or as data.source.")
        return self


class PreLearnerSettings(Settings):
    scale_observations: bool = True
    scale_rewards: bool = True
    n_step: PositiveInt = 1


class EvaluationSettings(Settings):
    """Rollouts in the job's `env`."""

    episodes: NonNegativeInt = 10
    every: NonNegativeInt = 0  # iterations; 0 scores only the final policy
    seed: Seed = 0


class MlflowSettings(Settings):
    enabled: bool = True
    tracking_uri: Annotated[str, PlainSerializer(public_uri, when_used="json")] | None = None
    experiment: str = "offbeat"
    run_name: str | None = None


class Job(Settings):
    """A job file's keys, the command line's flags and these arguments are the same settings."""

    data: DataSettings
    algo: Annotated[Algorithm, PlainValidator(_algorithm), PlainSerializer(to_settings)]
    updates: PositiveInt = 10_000
    out: Path | None = None
    batch_size: PositiveInt = 256
    dataset_num_iters_per_learner: PositiveInt = 500
    seed: Seed = 0
    data_seed: Seed | None = None
    split_seed: Seed = 0
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    env: str | None = None
    memory_budget: Annotated[ByteSize, Field(gt=0)] = ByteSize(DEFAULT_MEMORY_BUDGET)
    window_rows: PositiveInt | None = None
    address: str | None = None
    prelearner: PreLearnerSettings = PreLearnerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    mlflow: MlflowSettings = MlflowSettings()

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """`overrides` maps dotted keys, such as "algo.gamma", to values."""
        return cls(**with_overrides(read_yaml(Path(path)), overrides or {}))

    def to_dict(self) -> dict[str, Any]:
        values = self.model_dump(mode="json")
        values["data"]["mix"] = [
            log.model_dump(mode="json", exclude_unset=True) for log in self.data.mix
        ]
        return values

    def to_yaml(self) -> str:
        return dump_yaml(self.to_dict())

    @model_validator(mode="before")
    @classmethod
    def _required_groups(cls, values: Any) -> Any:
        """So that leaving one out gets that group's own advice."""
        return {"data": {}, "algo": {}, **values} if isinstance(values, Mapping) else values

    @field_validator("data", mode="before")
    @classmethod
    def _data_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DataSettings) else {"source": value}
