"""Named, reusable trainers, put together from functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from offbeat.algos.base import Algorithm
from offbeat.core.settings import flattened, refuse_unknown_keys
from offbeat.datasets.offline_data import OfflineData
from offbeat.learners.group import LearnerGroup
from offbeat.training.callbacks import Callback, TrainerView
from offbeat.training.config.job import Job
from offbeat.training.config.job_files import given_settings, with_overrides
from offbeat.training.trainer import Trainer

Hook = Callable[["BuiltTrainer"], object]
ResultHook = Callable[["BuiltTrainer", dict[str, float]], object]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of `build_trainer`. docs/extending.md gives the order in which they run."""

    name: str
    algorithm: str | type[Algorithm] | Algorithm
    default_config: Mapping[str, Any] = field(default_factory=dict)  # job settings
    validate_config: Callable[[Job], object] | None = None  # raises to refuse a job
    initial_state: Callable[["BuiltTrainer"], dict[str, Any]] | None = None
    before_setup: Hook | None = None
    after_setup: Hook | None = None
    before_iteration: Hook | None = None
    after_updates: ResultHook | None = None
    collect_metrics: Callable[["BuiltTrainer"], Mapping[str, float]] | None = None
    before_evaluation: Hook | None = None
    after_result: ResultHook | None = None
    make_data: Callable[[Job], OfflineData] | None = None
    make_learners: Callable[..., LearnerGroup] | None = None  # given `LearnerGroup`'s arguments
    training_loop: Hook | None = None  # one iteration's `trainer.update(n)` calls
    callbacks: Sequence[Callable[[], Callback]] = ()  # classes: each trainer gets its own


class BuiltTrainer(Trainer):
    """Takes job settings, nested or dotted, over its defaults. `state` is checkpointed as JSON."""

    recipe: ClassVar[Recipe]

    def __init__(
        self,
        config: Job | Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] = (),
        *,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        recipe = self.recipe
        job = _job(recipe, config or {}, settings)
        if recipe.validate_config:
            recipe.validate_config(job)
        own = [make() for make in recipe.callbacks]
        super().__init__(job, [_Hooks(self), *own, *callbacks], progress=progress)
        self.state: dict[str, Any] = recipe.initial_state(self) if recipe.initial_state else {}

    @classmethod
    def with_updates(cls, **changes: Any) -> type["BuiltTrainer"]:
        """A variant with some parts replaced. A `default_config` is merged into this one's."""
        refuse_unknown_keys(changes, [each.name for each in fields(Recipe)])
        defaults = _merged(cls.recipe.default_config, changes.pop("default_config", {}))
        recipe = replace(cls.recipe, default_config=defaults, **changes)
        return type(recipe.name, (BuiltTrainer,), {"recipe": recipe})

    def make_data(self) -> OfflineData:
        return self.recipe.make_data(self.job) if self.recipe.make_data else super().make_data()

    def make_learners(self, *arguments: Any, **options: Any) -> LearnerGroup:
        return (self.recipe.make_learners or super().make_learners)(*arguments, **options)

    def training_loop(self) -> None:
        if self.recipe.training_loop:
            self.recipe.training_loop(self)
        else:
            super().training_loop()


def build_trainer(
    name: str, algorithm: str | type[Algorithm] | Algorithm, **parts: Any
) -> type[BuiltTrainer]:
    """A `Trainer` class called `name`. `parts` are the other fields of `Recipe`."""
    recipe = Recipe(name=name, algorithm=algorithm)
    blank: type[BuiltTrainer] = type(name, (BuiltTrainer,), {"recipe": recipe})
    return blank.with_updates(**parts)


class _Hooks(Callback):
    """A recipe's hooks have the names and arguments of a callback's, and take their place."""

    def __init__(self, trainer: BuiltTrainer) -> None:
        self._trainer, self._recipe = trainer, trainer.recipe
        for name in vars(Callback).keys() & vars(self._recipe).keys() - {"after_updates"}:
            if hook := getattr(self._recipe, name):
                setattr(self, name, hook)

    def after_updates(self, trainer: TrainerView, result: dict[str, float]) -> None:
        if self._recipe.after_updates:
            self._recipe.after_updates(self._trainer, result)
        if self._recipe.collect_metrics:
            result.update(self._recipe.collect_metrics(self._trainer) or {})

    def get_state(self) -> Any:
        return self._trainer.state

    def set_state(self, state: Any) -> None:
        self._trainer.state = state


def _job(recipe: Recipe, config: Job | Mapping[str, Any], settings: Mapping[str, Any]) -> Job:
    if isinstance(config, Job):
        config = given_settings(config)
    job: dict[str, Any] = {"algo": recipe.algorithm}
    for layer in (recipe.default_config, config, settings):
        job = _merged(job, layer)
    return Job(**job)


def _merged(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    return with_overrides(base, flattened(layer))
