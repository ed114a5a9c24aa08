"""A job's settings as its data, its pre-learner and its streams."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch

from offbeat.algos.registry import check_handles
from offbeat.core import plugins
from offbeat.core.frozen import widened
from offbeat.core.spaces import Field
from offbeat.datasets.inspection import labelled
from offbeat.datasets.logs import Log
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.roles import missing_column
from offbeat.datasets.storage.places import Place
from offbeat.datasets.streaming.stream import Stream
from offbeat.errors import InputError, SettingError
from offbeat.policy.policy import Policy
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.startup import ray_session
from offbeat.training.adopting import adopt_spaces
from offbeat.training.config.job import Job
from offbeat.training.config.limits import resolved
from offbeat.training.saving.checkpoints import Checkpoint
from offbeat.training.saving.resuming import stored_settings
from offbeat.training.saving.run_folder import RunFolder

logger = logging.getLogger(__name__)


def session_of(job: Job) -> AbstractContextManager[None]:
    return ray_session(job.address, stall_seconds=job.faults.deadline, runtime_env=job.runtime_env)


def judging_device(job: Job) -> str:
    """Policies are judged in the driver, which on a cluster may have none of the job's GPUs."""
    return "cuda" if job.gpus_per_learner and torch.cuda.is_available() else "cpu"


def logs_of(job: Job) -> list[Log]:
    settings, names = job.data, DataOptions.model_fields.keys()
    logs = [Log(settings.source)] if settings.has_source else []
    for log in settings.mix:
        own = {name: getattr(log, name) for name in log.model_fields_set & names}
        logs.append(Log(log.source, log.weight, **own))
    return logs


def open_data(job: Job) -> OfflineData:
    increments = job.increments
    if job.resume and job.out and (stored := stored_settings(job, RunFolder(job.out))):
        increments = stored.get("increments", ())  # before that key, a log was always read whole
    return OfflineData(
        logs_of(job),
        env=job.env,
        holdout=job.holdout,
        split_seed=job.split_seed,
        data_seed=job.seed if job.data_seed is None else job.data_seed,
        memory_budget=job.memory_budget,
        engine=job.data_engine,
        increments=increments,
        **job.data.options,
    )


def make_streams(
    job: Job, data: OfflineData, prelearner: OfflinePreLearner, resumed: Checkpoint | None
) -> list[Stream]:
    """A resumed run keeps its windows, which fix the order of its rows, while its budget stands."""
    window_rows = job.window_rows
    if resumed and not window_rows and resumed.state.job["memory_budget"] == job.memory_budget:
        window_rows = resumed.state.job["window_rows"]
    if job.data_engine != "auto":
        data.engine = job.data_engine  # also where a recipe made the data
    learners = max(job.learners, 1)
    return data.sample(job.batch_size, learners, prelearner=prelearner, window_rows=window_rows)


def announce_engine(on_ray: bool) -> None:
    how = "ray" if on_ray else "local (in this process, without Ray)"
    logger.info("%s", labelled("Engine", how))


def make_prelearner(job: Job, data: OfflineData, earlier: Policy | None) -> OfflinePreLearner:
    """With an `earlier` policy, the data takes on its spaces and is scaled as its data was."""
    check_handles(job.algo, data.spec)
    _check_rewards(job, data)
    settings, spec = dict(job.prelearner), data.spec
    kind = plugins.load(settings.pop("subclass") or OfflinePreLearner, OfflinePreLearner)
    settings["transforms"] = [each.build() for each in job.prelearner.transforms]
    if job.prelearner.module_state:
        settings["module_state"] = _read_weights(job.prelearner.module_state)
    if earlier is not None:
        if earlier.spec.chunk != job.prelearner.chunk:
            problem = f"the run that --init-from names has {earlier.spec.chunk}. Set the same."
            raise SettingError(("prelearner", "chunk"), problem)
        adopt_spaces(data, earlier.spec)
        statistics = earlier.spec.statistics
        if earlier.scalers.reward is None:
            statistics = replace(statistics, reward=data.spec.statistics.reward)
        settings["scale_observations"] = earlier.scalers.obs is not None
        spec = replace(data.spec, statistics=statistics)
    if job.actions:
        fields = data.manifests[0].action_fields
        spec = replace(spec, limits=resolved(job.actions, fields, spec.actions))
        spec = replace(spec, action_fields=spec.action_fields or tuple(map(_unnested, fields)))
    elif earlier and earlier.spec.limits:
        logger.warning("--init-from: that run's policy has limits, and this job sets none.")
    prelearner: OfflinePreLearner = kind.for_algorithm(job.algo, spec, **settings)
    return prelearner


def _unnested(field: Field) -> Field:
    """Limits do not change whether the policy answers by name."""
    return replace(field, column=field.name, keys=())


def _check_rewards(job: Job, data: OfflineData) -> None:
    reads_rewards = {"reward", "return_to_go"} & set(job.algo.columns())
    for manifest in data.manifests:
        if reads_rewards and not manifest.has_rewards and job.prelearner.module_use != "reward":
            used = [name for columns in manifest.columns.values() for name in columns]
            error = missing_column(
                "reward", "reward", [*used, *manifest.ignored_columns], manifest.name
            )
            raise InputError(f"{error} Only --algo bc trains without rewards.")


def _read_weights(path: str) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.torch.load(Place.parse(path).read())
        return {name: widened(tensor).numpy() for name, tensor in tensors.items()}
    except (OSError, safetensors.SafetensorError) as error:
        problem = f"{path} cannot be read as safetensors: {error}"
        raise SettingError(("prelearner", "module_state"), problem) from None
