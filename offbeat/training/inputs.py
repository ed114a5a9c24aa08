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
from offbeat.core.spaces import (
    ActionSpace,
    CandidateSet,
    Continuous,
    Field,
    Mixed,
    ObservationSpace,
    choices_of,
)
from offbeat.core.spec import DataSpec
from offbeat.datasets.inspection import labelled
from offbeat.datasets.logs import Log
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.prepare.checks import bounds_warnings
from offbeat.datasets.roles import missing_column
from offbeat.datasets.storage.places import Place
from offbeat.datasets.streaming.stream import Stream
from offbeat.errors import InputError, SettingError, listing
from offbeat.policy.observations import positions
from offbeat.policy.policy import Policy
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.runtime.startup import ray_session
from offbeat.training.config.job import Job
from offbeat.training.config.limits import resolved
from offbeat.training.saving.checkpoints import Checkpoint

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
    return OfflineData(
        logs_of(job),
        env=job.env,
        holdout=job.holdout,
        split_seed=job.split_seed,
        data_seed=job.seed if job.data_seed is None else job.data_seed,
        memory_budget=job.memory_budget,
        engine=job.data_engine,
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
        _adopt_spaces(data, earlier.spec)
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


def _adopt_spaces(data: OfflineData, earlier: DataSpec) -> None:
    def refuse(what: str, was: object, now: object) -> InputError:
        return InputError(f"--init-from: that run has {what} {was}, but this data has {now}.")

    observations, actions = data.spec.observations, data.spec.actions
    known, names = earlier.observations.vocabularies, [field.name for field in observations.fields]
    if not observations.is_laid_out_like(earlier.observations):
        raise refuse("observations of", earlier.observations, observations)
    earlier_names = [field.name for field in earlier.observations.fields]
    if names != earlier_names and sorted(names) == sorted(earlier_names):
        raise refuse("the columns in the order", listing(earlier_names), listing(names))
    for position, words in observations.vocabularies.items():
        if not set(words) <= set(known[position]):
            raise refuse("the categories", listing(known[position]), listing(words))

    adopted = earlier.actions
    if "candidates" in (actions.kind, adopted.kind):
        adopted = _adopted_candidates(actions, adopted)
    elif _choices_in(actions) != _choices_in(adopted):
        raise refuse("beside its amounts", _choices_in(adopted), _choices_in(actions))
    elif choices_of(actions) and len(choices_of(actions)) == len(choices_of(adopted)):
        for now, was in zip(choices_of(actions), choices_of(adopted), strict=True):
            if not set(now.labels) <= set(was.labels) or (data.spec.has_masks and now != was):
                raise refuse("the actions", listing(was.labels), listing(now.labels))
    elif (
        isinstance(actions, Continuous)
        and isinstance(adopted, Continuous)
        and actions.size == adopted.size
    ):
        adopted = replace(adopted, logged_normalized=actions.logged_normalized)
        data.warnings += bounds_warnings(data.spec.statistics.action, adopted, "the earlier run")
    else:
        raise refuse("actions that are", adopted, actions)
    logged, statistics = _adopted(observations, earlier.observations), data.spec.statistics
    if logged.filling != observations.filling and earlier.statistics.obs.count:
        # Those of the data's own rows are of other fillings, and perhaps of other marks.
        moments = replace(earlier.statistics.obs, count=statistics.transitions)
        statistics = replace(statistics, obs=moments, fences=earlier.statistics.fences)
    data.spec = replace(data.spec, observations=logged, actions=adopted, statistics=statistics)


def _choices_in(space: ActionSpace) -> str:
    choices = space.choices if isinstance(space, Mixed) else ()
    return "; ".join(f"{listing(c.labels, 1000)} at {c.entry}" for c in choices) or "no choice"


def _adopted_candidates(own: ActionSpace, earlier: ActionSpace) -> CandidateSet:
    """The earlier networks fix the features. The lists and the items are the new data's."""
    now, was = (
        [(f.name, f.shape, f.categories is None) for f in getattr(space, "fields", ())]
        for space in (own, earlier)
    )
    if not (isinstance(own, CandidateSet) and isinstance(earlier, CandidateSet) and now == was):
        names = [listing(each[0] for each in form) or "none" for form in (was, now)]
        raise InputError(
            f"--init-from: that run's candidates have the features {names[0]}, "
            f"but this data's have {names[1]}."
        )
    table = own.table
    if table:
        values = np.array(table.values, float).reshape(len(table.ids), -1)
        for at, words in own.features.vocabularies.items():
            codes = np.append(positions(words, earlier.features.vocabularies[at]), -1)
            values[:, at] = codes[np.nan_to_num(values[:, at], nan=-1).astype(int)]
        table = replace(table, values=tuple(v if v == v else None for v in values.ravel().tolist()))
    learned = {name: getattr(earlier, name) for name in ("fields", "shift", "scale", "gaps")}
    return replace(own, **learned, table=table)


def _adopted(own: ObservationSpace, earlier: ObservationSpace) -> ObservationSpace:
    """The earlier networks fix the marks. What the numbers are made from is the new data's."""
    filling = earlier.filling or (own.filling and replace(own.filling, marked=()))
    adopted = replace(earlier, history=1, embedding=None, filling=filling)
    signs = [[field.column[:1] == "-" for field in each.fields] for each in (own, earlier)]
    sql = [each.derivation.columns if each.derivation else () for each in (own, earlier)]
    if sql[0] == sql[1] and signs[0] == signs[1]:
        return replace(adopted, derivation=own.derivation)
    logger.warning(
        "--init-from: that run derives or negates its observations otherwise. "
        "The new policy takes them as this data has them."
    )
    words = iter(earlier.vocabularies.values())
    fields = [f if f.categories is None else replace(f, categories=next(words)) for f in own.fields]
    return replace(adopted, fields=tuple(fields), images=own.images, derivation=own.derivation)
