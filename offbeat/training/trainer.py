"""One job, from its log to its policy."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from offbeat.datasets.logs import Log
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.places import public_uri
from offbeat.datasets.report import describe_data
from offbeat.datasets.roles import missing_column
from offbeat.errors import InputError
from offbeat.evaluation.rollouts import evaluate_in_env
from offbeat.learners.learner import TorchLearner
from offbeat.policy.policy import Policy
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.startup import ray_session
from offbeat.training.callbacks import Callback
from offbeat.training.job import Job
from offbeat.training.reporting import LogToMlflow, ShowProgress, WriteProgress
from offbeat.training.run_folder import RunFolder, fresh_run_path

logger = logging.getLogger(__name__)


class Trainer:
    """`train()` runs one iteration and `fit()` the whole job.

    Set-up happens on first use. After `train()` calls of your own, call `fit()` or `close()`, or
    use the trainer in a `with` block: that writes the policy and stops what the trainer started.
    """

    data: OfflineData
    learner: TorchLearner

    def __init__(
        self, job: Job, callbacks: Sequence[Callback] = (), *, progress: bool = False
    ) -> None:
        self.job = job
        self.folder = RunFolder(job.out or fresh_run_path(job.algo.name))
        self.folder.refuse_if_used()
        self.status = "new"  # then running, and at last finished, stopped or failed
        self.updates = self.iteration = 0
        self.result: dict[str, Any] = {}
        self._mlflow = LogToMlflow()
        self._callbacks = [
            *callbacks,
            WriteProgress(),
            *([self._mlflow] if job.mlflow.enabled else []),
            *([ShowProgress()] if progress else []),
        ]
        self._metrics: dict[str, float] = {}
        self._resources = ExitStack()

    @property
    def done(self) -> bool:
        return self.updates >= self.job.updates

    def setup(self) -> None:
        """Prepare the data, start Ray and build the learner. Bad input leaves no run folder."""
        if self.status != "new":
            return
        self._started = time.perf_counter()
        try:
            self._setup()
        except BaseException:
            self.status = "failed"
            self._resources.close()
            raise

    def train(self) -> dict[str, float]:
        """Do `dataset_num_iters_per_learner` updates, or what is left of the job."""
        self.setup()
        if self.status != "running":
            raise InputError(f"This trainer cannot train: its job has {self.status}.")
        job, size = self.job, self.job.dataset_num_iters_per_learner
        count = size if self.done else min(size, job.updates - self.updates)
        try:
            metrics = self.learner.update_from_iterator(self._stream, count)
            self.updates, self.iteration = self.learner.updates, self.iteration + 1
            result = {"iteration": self.iteration, "updates": self.updates, **metrics}
            if self.done or (job.evaluation.every and self.iteration % job.evaluation.every == 0):
                result |= self.evaluate()
            result["seconds"] = time.perf_counter() - self._started
            for callback in self._callbacks:
                callback.after_result(self, result)
        except BaseException as error:
            self.close(error)
            raise
        self._metrics = result
        return result

    def fit(self) -> dict[str, Any]:
        """Run the job to its end, and return what `result.json` holds."""
        with self:
            while not self.done:
                self.train()
        return self.result

    def evaluate(self) -> dict[str, float]:
        """Score the current policy in the job's environment, if it has one."""
        env, settings = self.job.env, self.job.evaluation
        if not env or not settings.episodes:
            return {}
        scores = evaluate_in_env(self.policy(), env, episodes=settings.episodes, seed=settings.seed)
        return {
            f"evaluation/{key}": scores[key] for key in ("return_mean", "return_std", "length_mean")
        }

    def policy(self) -> Policy:
        self.setup()
        return self.learner.policy()

    def close(self, error: BaseException | None = None) -> None:
        """End the job. Unless `error` ended it, its policy is written. Later calls do nothing."""
        if self.status != "running":
            return
        with self._resources:
            self.status = "failed" if isinstance(error, Exception | None) else "stopped"
            if error is None:
                self.policy().save(self.folder.policy)
                self.status = "finished"
            self.result = self._summary(error)
            self.folder.write_result(self.result)

    def __enter__(self) -> Self:
        self.setup()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close(error)

    def _setup(self) -> None:
        job = self.job
        self._resources.enter_context(ray_session(job.address))
        self.data = self._open_data()
        for line in describe_data(self.data):
            logger.info("%s", line)
        for warning in self.data.warnings:
            logger.warning("%s", warning)
        self._check_rewards()
        prelearner = OfflinePreLearner.for_algorithm(
            job.algo, self.data.spec, **dict(job.prelearner)
        )
        [self._stream] = self.data.sample(
            job.batch_size, prelearner=prelearner, window_rows=job.window_rows
        )
        self.learner = TorchLearner(
            job.algo, self.data.spec, seed=job.seed, total_updates=job.updates
        )
        self._resources.callback(self.learner.close)
        self.learner.attach(self._stream).warm_up()

        settled = {
            "out": self.folder.path,
            "data_seed": self.data.data_seed,
            "window_rows": self._stream.window_rows,
        }
        self.job = job.model_copy(update=settled)
        self.folder.claim(self.job.to_yaml())
        for callback in self._callbacks:
            callback.after_setup(self)
            self._resources.callback(callback.on_close, self)
        self._setup_seconds = time.perf_counter() - self._started
        self.status = "running"

    def _open_data(self) -> OfflineData:
        job, data, names = self.job, self.job.data, DataOptions.model_fields.keys()
        logs = [] if isinstance(data.source, tuple) and not data.source else [Log(data.source)]
        for log in data.mix:
            own = {name: getattr(log, name) for name in log.model_fields_set & names}
            logs.append(Log(log.source, log.weight, **own))
        return OfflineData(
            logs,
            env=job.env,
            holdout=job.holdout,
            split_seed=job.split_seed,
            data_seed=job.seed if job.data_seed is None else job.data_seed,
            memory_budget=job.memory_budget,
            **{name: getattr(data, name) for name in names},
        )

    def _check_rewards(self) -> None:
        if {"reward", "return_to_go"} & set(self.job.algo.columns()):
            for manifest in self.data.manifests:
                if not manifest.has_rewards:
                    used = [name for names in manifest.columns.values() for name in names]
                    columns, where = [*used, *manifest.ignored_columns], manifest.name
                    error = missing_column("reward", "reward", columns, where)
                    raise InputError(f"{error} Only --algo bc trains without rewards.")

    def _summary(self, error: BaseException | None) -> dict[str, Any]:
        run = self._mlflow.run
        return {
            "status": self.status,
            "error": str(error) if isinstance(error, Exception) else None,
            "algorithm": self.job.algo.name,
            "updates": self.learner.updates,
            "weights_sha256": self.learner.weights_sha256(),
            "mlflow_run_id": run.run_id if run else None,
            "mlflow_tracking_uri": public_uri(run.tracking_uri) if run else None,
            "out": str(self.folder.path),
            "data_digest": self.data.digest,
            "logged_return_mean": self.data.return_mean,
            "return_mean": self._metrics.get("evaluation/return_mean"),
            "setup_seconds": self._setup_seconds,
            "seconds": time.perf_counter() - self._started,
            "metrics": self._metrics,
        }
