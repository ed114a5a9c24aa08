"""One job, from its log to its policy."""

import atexit
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import ceil
from typing import Any, Self

from offbeat.algos.auto import Auto
from offbeat.core import plugins
from offbeat.datasets.inspection import announce
from offbeat.datasets.offline_data import OfflineData
from offbeat.errors import InputError, OffbeatError, SettingError, TrainingError
from offbeat.evaluation.rollouts import evaluate_in_env
from offbeat.learners.group import LearnerGroup, check_resources
from offbeat.policy.policy import Policy
from offbeat.training.callbacks import Callback
from offbeat.training.config.job import Job
from offbeat.training.config.remembered import has_first_rules
from offbeat.training.engine import Asked, Engine
from offbeat.training.fitted import check_options
from offbeat.training.hooks.measuring import AssessHeldOut, MeasureSystem, WatchValueRange
from offbeat.training.hooks.profiling import Profile
from offbeat.training.hooks.reporting import ShowProgress, Track, WriteProgress, summary
from offbeat.training.inputs import announce_engine, open_data, session_of
from offbeat.training.loop import Loop
from offbeat.training.progress import Iteration
from offbeat.training.saving.origin import with_origin_pinned
from offbeat.training.saving.resuming import as_chosen_before
from offbeat.training.saving.run_folder import RunFolder, fresh_run_path
from offbeat.training.signals import SignalGuard
from offbeat.training.suiting import announce_suited

logger = logging.getLogger(__name__)

_LAST_CHECKPOINT_SECONDS = 3


class Trainer:
    """`train()` runs one iteration and `fit()` the whole job.

    Set-up happens on first use. After `train()` calls of your own, call `fit()` or `close()`, or
    use the trainer in a `with` block: that writes the policy and stops what the trainer started.
    """

    engine: Engine
    resources: ExitStack  # closed when the job ends
    _writes_behind = False  # whether `train` may return before its checkpoint is written

    def __init__(
        self, job: Job, callbacks: Sequence[Callback] = (), *, progress: bool = False
    ) -> None:
        check_options(job)
        self.job = job
        self.folder = RunFolder(job.out or fresh_run_path(job.algo.name))
        self.folder.refuse_if_used(job.resume)
        if job.resume and has_first_rules(self.folder.path / "job.yaml"):
            self.job = job.model_copy(update={"data": job.data.model_copy(update={"rules": 1})})
        if job.resume and isinstance(job.algo, Auto):
            self.job = as_chosen_before(self.job, self.folder)
        self._is_announced = False
        self.status = "new"  # then starting and running, and at last finished, stopped or failed
        self.result: dict[str, Any] = {}
        self.setup_seconds = 0.0
        self._records = WriteProgress(self)
        named = [each.build() for each in job.callbacks]
        if odd := [each for each in named if not isinstance(each, Callback)]:
            raise SettingError(("callbacks",), f"{odd[0]!r} is no offbeat.Callback.")
        self._callbacks = [
            AssessHeldOut(),
            MeasureSystem(),
            *named,
            *callbacks,
            WatchValueRange(),
            self._records,
            Track(self),
            *([Profile()] if job.profile else []),
            *([ShowProgress()] if progress else []),
        ]
        self.resources, self._signals = ExitStack(), SignalGuard()
        self._asked = Asked()

    @property
    def data(self) -> OfflineData:
        return self.setup().data

    @property
    def group(self) -> LearnerGroup:
        return self.setup().group

    @property
    def updates(self) -> int:
        return self.setup().progress.updates

    @property
    def iteration_updates(self) -> int:
        job = self.job
        fewest = ceil(job.min_iteration_rows / (job.batch_size * self.group.size))
        return max(job.dataset_num_iters_per_learner, fewest)

    @property
    def done(self) -> bool:
        progress = self.setup().progress
        return not progress.current.updates and self.engine.rules.reason(progress) is not None

    def setup(self) -> Engine:
        """Prepare the data and start Ray and the learners. Bad input leaves no run folder."""
        if self.status == "new":
            self.status = "starting"
            with self._closing_on_error():
                self._setup()
        return self.engine

    def train(self) -> dict[str, float]:
        """Do `dataset_num_iters_per_learner` updates, or what is left of the job."""
        if self.status not in ("new", "running"):
            raise InputError(f"This trainer cannot train: its job has {self.status}.")
        self._asked.past_end = self.done
        if self._asked.past_end:
            logger.warning("Training past the job's end, where its learning-rate schedules ended.")
        with self._closing_on_error():
            return self.engine.recovering(self._iterate)

    def fit(self) -> dict[str, Any]:
        """Run the job to its end, and return what `result.json` holds.

        SIGINT and SIGTERM checkpoint the job, clean up and raise `Stopped`.
        """
        self._writes_behind = True
        with self._signals.installed(), self:
            while not self.done:
                self.train()
        return self.result

    def make_data(self) -> OfflineData:
        return open_data(self.job)

    def make_learners(self, *arguments: Any, **options: Any) -> LearnerGroup:
        return LearnerGroup(*arguments, **options)

    def announce(self) -> None:
        """Say what was understood of the data."""
        if not self._is_announced:
            announce(self.engine.data)
        announce_engine(self.engine.streams[0].on_ray)
        announce_suited(self.engine.job)

    def begin_iteration(self) -> None:
        self._asked.updates = 0
        for callback in () if self.engine.progress.current.updates else self._callbacks:
            callback.before_iteration(self)

    def log_scalar(self, tag: str, value: float, step: int | None = None) -> None:
        """Add a point to MLflow and TensorBoard. By default its step is the current update."""
        if tag in ("updates", "step", "timestamp"):
            raise InputError(f"A scalar cannot be called {tag}.")
        updates = self.updates
        self._records.add_scalar(updates, updates if step is None else int(step), tag, float(value))

    def training_loop(self) -> None:
        """One iteration's updates. An override calls `update` as often as it likes."""
        self.update(self.iteration_updates, self.job.min_iteration_seconds)

    def update(self, count: int, seconds: float = 0) -> dict[str, float]:
        """Do `count` more updates, or fewer if the job ends, and report on the iteration so far.

        It goes on until the iteration has lasted `seconds`. After a resume in mid-iteration, the
        updates that were already done count first.
        """
        engine = self.engine
        self._asked.updates += count
        self._asked.seconds = seconds
        Loop(self._signals).advance([engine], self._asked)
        engine.raise_failure()
        if not engine.progress.current.updates:
            raise InputError("A training loop has to do at least one update in an iteration.")
        return engine.progress.current.report()

    def evaluate(self) -> dict[str, float]:
        """Score the current policy in the job's environment, if it has one."""
        env, settings = self.job.env, self.job.evaluation
        if not env or not settings.episodes:
            return {}
        for callback in self._callbacks:
            callback.before_evaluation(self)
        scores = evaluate_in_env(self.policy(), env, episodes=settings.episodes, seed=settings.seed)
        return {
            f"evaluation/{key}": scores[key] for key in ("return_mean", "return_std", "length_mean")
        }

    def policy(self) -> Policy:
        engine = self.setup()
        return engine.group.policy() if self.status == "running" else engine.saved.policy

    def close(self, error: BaseException | None = None) -> None:
        """End the job. Unless `error` ended it, its policy is written. Later calls do nothing."""
        if self.status not in ("starting", "running"):
            return
        was_running = self.status == "running"
        self.status = "failed" if isinstance(error, Exception | None) else "stopped"
        with self._signals.deferred(), self.resources:
            if was_running:
                self._finish(error and self._signals.explained(error))

    def __enter__(self) -> Self:
        self.setup()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)

    def _setup(self) -> None:
        for callback in self._callbacks:
            callback.before_setup(self)
        started, job = time.perf_counter(), with_origin_pinned(self.job)
        self.resources.enter_context(self.folder.held(job.resume))
        self.resources.enter_context(session_of(job))
        check_resources(job.learners, job.cpus_per_learner, job.gpus_per_learner)
        make_data = cache(self.make_data)
        if isinstance(job.algo, Auto):
            announce(make_data())
            self._is_announced = True
            choose = plugins.load(job.algo.chooser)
            job = choose(
                job.model_copy(update={"increments": make_data().increments}),
                make_data(),
                self.folder,
            )
        self.engine = Engine(job, self.folder, self._callbacks, make_data, self.make_learners)
        self.announce()
        self.resources.enter_context(self.engine.group)
        self.engine.start()
        self.job = self.engine.job
        self.folder.begin(self.job.to_yaml())
        self._records.rewind(self.engine.progress)
        self.status = "running"
        for callback in self._callbacks:
            self.resources.callback(callback.on_close, self)
            callback.after_setup(self)
        self.engine.recovering(self.engine.take_restore_point)
        self.setup_seconds = time.perf_counter() - started
        at_exit = partial(self.close, SystemExit())
        atexit.register(at_exit)
        self.resources.callback(atexit.unregister, at_exit)

    def _iterate(self) -> dict[str, float]:
        job, engine = self.job, self.engine
        progress, rules = engine.progress, engine.rules
        self.begin_iteration()
        self._asked.updates = 0
        self.training_loop()
        engine.finish_writing()  # a callback may look for the last iteration's checkpoint
        number = progress.iteration + 1
        result = {"iteration": number, "updates": progress.updates, **self.update(0)}
        result["seconds"] = engine.read_clock()
        for callback in self._callbacks:
            callback.after_updates(self, result)
        ends = rules.reason(progress) or rules.ends_on(progress, result)
        if ends or (job.evaluation.every and number % job.evaluation.every == 0):
            result |= self.evaluate()
        with self._signals.deferred():
            progress.iteration, progress.current = number, Iteration()
            for callback in self._callbacks:
                callback.after_result(self, result)
            rules.note(progress, result)
            if engine.checkpointer.note(progress, result, rules.phases) or self.done:
                engine.save(wait=self.done or not self._writes_behind)
        return result

    def _finish(self, error: BaseException | None) -> None:
        engine = self.engine
        try:
            if error is not None:
                engine.group.deadline = _LAST_CHECKPOINT_SECONDS
            engine.save_if_changed()
            if error is None:
                self.folder.publish(engine.saved.policy)
                self.status = "finished"
        except (OffbeatError, OSError) as failure:
            if error is None:
                error = failure
                raise TrainingError(f"The job in {self.folder.path} failed: {failure}") from failure
            logger.warning("%s The last checkpoint stands.", failure)
        finally:
            self.result = summary(self, error)
            self.folder.write_result(self.result)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            if isinstance(error, OSError):
                raise TrainingError(f"The job in {self.folder.path} failed: {error}") from error
            raise
