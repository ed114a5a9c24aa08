"""Everything that defines a training job."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator
from pydantic.types import ByteSize, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from offbeat.algos.auto import Auto
from offbeat.algos.base import Algorithm
from offbeat.algos.registry import from_settings, to_settings
from offbeat.core.settings import Settings
from offbeat.core.uris import is_registered, public_uri
from offbeat.datasets.options import DataOptions
from offbeat.errors import SettingError
from offbeat.learners.backend import BackendName
from offbeat.learners.distributed.resources import Strategy
from offbeat.learners.precision import Precision
from offbeat.runtime.engines import DEFAULT_MEMORY_BUDGET, EngineName
from offbeat.tracking.tracker import MlflowSettings, TensorBoardSettings
from offbeat.training.config.extensions import Buildable, Named
from offbeat.training.config.job_files import dump_yaml, read_yaml, with_overrides
from offbeat.training.config.limits import LimitsByName
from offbeat.training.config.secrets import resolved, without_secrets


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    if isinstance(value, list | tuple) and all(isinstance(v, str | os.PathLike) for v in value):
        return tuple(map(os.fspath, value))
    return value


def _described_path(path: str) -> str:
    """A path that holds from any folder, or a URI without credentials."""
    is_uri = "://" in path or is_registered(path)
    return public_uri(path) if is_uri else str(Path(path).expanduser().absolute())


def _described_source(value: Any) -> Any:
    if isinstance(value, tuple):
        return [
            _described_path(path) if Path(path).exists() or "*" in path else public_uri(path)
            for path in value
        ]
    return f"<{type(value).__name__} in memory>"


def _algorithm(value: Any) -> Algorithm:
    if isinstance(value, Algorithm):
        return value
    return from_settings(value if isinstance(value, Mapping) else {"name": value})


Source = Annotated[
    Any, BeforeValidator(_source), PlainSerializer(_described_source, when_used="json")
]
PathOrUri = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    PlainSerializer(_described_path, when_used="json"),
]
RuntimeEnv = Annotated[
    dict[str, Any],
    AfterValidator(lambda value: resolved(value)),
    PlainSerializer(lambda value: without_secrets(value), when_used="json"),
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class MixedLog(DataOptions):
    source: Source
    weight: PositiveFloat = 1.0


class DataSettings(DataOptions):
    source: Source = ()
    mix: tuple[MixedLog, ...] = ()  # each takes the options here unless it sets its own

    @property
    def has_source(self) -> bool:
        return not isinstance(self.source, tuple) or bool(self.source)

    @property
    def options(self) -> dict[str, Any]:
        unsaid = {"episode_end"} - self.model_fields_set
        return {
            name: getattr(self, name) for name in DataOptions.model_fields if name not in unsaid
        }

    @pydantic.model_validator(mode="after")
    def _has_a_log(self) -> Self:
        if not self.has_source and not self.mix:
            raise SettingError((), "name the log to train on, as DATA or as data.source.")
        return self


class PreLearnerSettings(Settings):
    scale_observations: bool = True
    scale_rewards: bool = True
    n_step: PositiveInt | None = None  # by default the algorithm's
    history: PositiveInt = 1
    chunk: PositiveInt = 1  # actions that are chosen at once
    random_shift: Annotated[int, Field(ge=0, le=64)] = 0  # pixels, of each image in a batch
    reward_scale: PositiveFloat | None = None  # by default the rewards' root mean square
    reward_shift: float = 0.0
    transforms: tuple[Buildable, ...] = ()  # they run first, on raw units
    subclass: Named = None
    module_spec: Named = None
    module_state: PathOrUri | None = None  # a safetensors file
    module_use: Literal["embed", "reward"] | None = None


class EvaluationSettings(Settings):
    """Rollouts in the job's `env`."""

    episodes: NonNegativeInt = 10
    every: NonNegativeInt = 0  # iterations; 0 scores only the final policy
    seed: Seed = 0


class StopSettings(Settings):
    """Reasons to stop besides `updates`. The first that is met ends the job."""

    rows: PositiveInt | None = None
    passes: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    metric: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    patience: PositiveInt | None = None  # readings of the metric without a gain
    min_delta: NonNegativeFloat = 0.0
    mode: Literal["min", "max"] | None = None

    @pydantic.model_validator(mode="after")
    def _metric_has_a_rule(self) -> Self:
        has_rule = any(rule is not None for rule in (self.at_least, self.at_most, self.patience))
        if has_rule != (self.metric is not None):
            raise SettingError(("metric",), "it goes together with at_least, at_most or patience.")
        return self


class CheckpointSettings(Settings):
    every: PositiveInt = 1  # iterations
    min_seconds: NonNegativeFloat = 0.0  # between periodic ones
    most_share: Annotated[float, Field(gt=0, le=1)] = 0.05  # of the time, spent on periodic ones
    keep: PositiveInt = 3
    best: str | None = None  # a metric; by default the score, in a job that has one
    mode: Literal["min", "max"] | None = None
    folder: PathOrUri | None = None


class FaultSettings(Settings):
    max_restarts: NonNegativeInt = 3
    deadline: PositiveFloat = 300.0  # seconds without progress


@dataclass(frozen=True)
class _AlgoKeys:
    """The algorithm's settings that were given. An `Algorithm` or a preset gives them all."""

    names: frozenset[str] | None = field(default=None, compare=False)


class Job(Settings):
    """A job file's keys, the command line's flags and these arguments are the same settings."""

    data: DataSettings
    algo: Annotated[Algorithm, PlainValidator(_algorithm), PlainSerializer(to_settings)]
    updates: PositiveInt | None = None
    out: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    resume: bool = False
    init_from: PathOrUri | None = None
    batch_size: PositiveInt = 256
    dataset_num_iters_per_learner: PositiveInt = 500
    min_iteration_seconds: NonNegativeFloat = 0.0
    min_iteration_rows: NonNegativeInt = 0
    seed: Seed = 0
    data_seed: Seed | None = None
    split_seed: Seed = 0
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    env: str | None = None
    memory_budget: Annotated[ByteSize, Field(gt=0)] = ByteSize(DEFAULT_MEMORY_BUDGET)
    window_rows: PositiveInt | None = None
    increments: tuple[tuple[PositiveInt, ...], ...] | None = None  # as `OfflineData` has them
    engine: EngineName = "auto"
    learners: NonNegativeInt = 0
    gpus_per_learner: Annotated[float, Field(ge=0, le=1)] = 0.0
    cpus_per_learner: PositiveInt | None = None
    placement_strategy: Strategy = "pack"
    precision: Precision = "float32"
    backend: BackendName = "auto"  # eager overrules the next four
    trace: bool = True
    cuda_graph: bool = True
    kernels: bool = True
    # A number is the first update that is compiled.
    compile: pydantic.StrictBool | NonNegativeInt | Literal["auto"] = "auto"
    address: str | None = None
    runtime_env: RuntimeEnv | None = None
    actions: LimitsByName = Field(default_factory=dict)
    stop: StopSettings = StopSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    faults: FaultSettings = FaultSettings()
    prelearner: PreLearnerSettings = PreLearnerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    mlflow: MlflowSettings = MlflowSettings()
    tensorboard: TensorBoardSettings = TensorBoardSettings()
    ui: Literal["mlflow", "tensorboard"] | None = None
    profile: bool = False
    callbacks: tuple[Buildable, ...] = ()
    suited: dict[str, Any] | None = None  # the defaults that were taken from the log, once they are

    _algo_keys: _AlgoKeys = pydantic.PrivateAttr(_AlgoKeys())

    def with_algo(self, settings: Mapping[str, Any]) -> Self:
        job = self.model_copy(update={"algo": from_settings(settings)})
        job._algo_keys = _AlgoKeys(frozenset(settings))
        return job

    def gives(self, key: str) -> bool:
        """Whether this dotted setting was set on purpose."""
        group, _, name = key.partition(".")
        if (names := self._algo_keys.names) is None:
            return True
        if group == "algo":
            return name in names
        return (
            name in getattr(self, group).model_fields_set if name else key in self.model_fields_set
        )

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _note_algo_keys(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        job = validate(values)
        algo = values.get("algo") if isinstance(values, Mapping) else job.algo
        if values is not job and (isinstance(algo, Auto) or not isinstance(algo, Algorithm)):
            given = algo if isinstance(algo, Mapping) else {}
            job._algo_keys = _AlgoKeys(None if given.get("preset") else frozenset(given))
        return job

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """`overrides` maps dotted keys, such as "algo.gamma", to values."""
        return cls(**with_overrides(read_yaml(Path(path)), overrides or {}))

    @property
    def data_engine(self) -> EngineName:
        """`engine`, unless another setting asks for Ray. Under "auto" the log's size decides."""
        return "ray" if self.learners or self.address or self.runtime_env else self.engine

    def to_dict(self) -> dict[str, Any]:
        values = self.model_dump(mode="json")
        values["out"] = self.out and str(self.out.absolute())
        values["data"]["mix"] = [
            log.model_dump(mode="json", exclude_unset=True) for log in self.data.mix
        ]
        return values

    def to_yaml(self) -> str:
        return dump_yaml(self.to_dict())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _required_groups(cls, values: Any) -> Any:
        """So that leaving one out gets that group's own advice."""
        return {"data": {}, "algo": {}, **values} if isinstance(values, Mapping) else values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _holdout_after_is_a_data_option(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or "holdout_after" not in values:
            return values
        values = dict(values)
        after = values.pop("holdout_after")
        return values if after is None else with_overrides(values, {"data.holdout_after": after})

    @pydantic.model_validator(mode="after")
    def _combinations(self) -> Self:
        if self.out and self.out.parts and self.out.parts[0].endswith(":") and not self.out.drive:
            raise SettingError(("out",), "it must be a folder; checkpoint.folder may be a URI.")
        if self.resume and not self.out:
            raise SettingError(("resume",), "name the run's folder with --out.")
        for key in ("learners", "address", "runtime_env"):
            if self.engine == "local" and getattr(self, key):
                problem = "it needs Ray, and engine local trains one learner in this process."
                raise SettingError((key,), problem)
        if self.ui and not getattr(self, self.ui).enabled:
            raise SettingError(("ui",), f"it needs {self.ui}.enabled to be true.")
        if self.precision == "tf32" and not self.gpus_per_learner:
            raise SettingError(("precision",), "tf32 needs a GPU: set gpus_per_learner.")
        is_timed = any(log.holdout_after is not None for log in (self.data, *self.data.mix))
        if self.holdout and is_timed:
            raise SettingError(("holdout",), "give it or holdout_after, and not both.")
        is_measured = "held_out/" in f"{self.stop.metric} {self.checkpoint.best}"
        if is_measured and not (self.holdout or is_timed):
            raise SettingError(("holdout",), "set it, to have held_out/ metrics.")
        metrics = {"stop.metric": self.stop.metric, "checkpoint.best": self.checkpoint.best}
        is_scored = self.env and self.evaluation.every
        for key, metric in metrics.items():
            if metric and metric.startswith("evaluation/") and not is_scored:
                raise SettingError((key,), f"{metric} needs env and evaluation.every to be set.")
        return self

    @pydantic.field_validator("learners")
    @classmethod
    def _a_local_learner_is_no_actor(cls, learners: int, info: pydantic.ValidationInfo) -> int:
        return 0 if learners == 1 and info.data.get("engine") == "local" else learners

    @pydantic.field_validator("data", mode="before")
    @classmethod
    def _data_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DataSettings) else {"source": value}
