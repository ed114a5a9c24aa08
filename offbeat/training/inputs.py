"""A job's settings as its data and its pre-learner."""

from dataclasses import replace

from offbeat.datasets.checks import bounds_warnings
from offbeat.datasets.logs import Log
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.roles import missing_column
from offbeat.errors import InputError, listing
from offbeat.policy.policy import Policy
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.spaces import Continuous, Discrete
from offbeat.spec import DataSpec
from offbeat.training.job import Job


def open_data(job: Job) -> OfflineData:
    settings, names = job.data, DataOptions.model_fields.keys()
    logs = [Log(settings.source)] if settings.has_source else []
    for log in settings.mix:
        own = {name: getattr(log, name) for name in log.model_fields_set & names}
        logs.append(Log(log.source, log.weight, **own))
    data = OfflineData(
        logs,
        env=job.env,
        holdout=job.holdout,
        split_seed=job.split_seed,
        data_seed=job.seed if job.data_seed is None else job.data_seed,
        memory_budget=job.memory_budget,
        **{name: getattr(settings, name) for name in names},
    )
    for manifest in data.manifests:
        if not manifest.has_rewards and {"reward", "return_to_go"} & set(job.algo.columns()):
            used = [name for columns in manifest.columns.values() for name in columns]
            error = missing_column(
                "reward", "reward", [*used, *manifest.ignored_columns], manifest.name
            )
            raise InputError(f"{error} Only --algo bc trains without rewards.")
    return data


def make_prelearner(job: Job, data: OfflineData, earlier: Policy | None) -> OfflinePreLearner:
    """With an `earlier` policy, the data takes on its spaces and is scaled as its data was."""
    if earlier is None:
        return OfflinePreLearner.for_algorithm(job.algo, data.spec, **dict(job.prelearner))
    _adopt_spaces(data, earlier.spec)
    statistics = earlier.spec.statistics
    if earlier.scalers.reward is None:
        statistics = replace(statistics, reward=data.spec.statistics.reward)
    settings = dict(job.prelearner)
    settings["scale_observations"] = earlier.scalers.obs is not None
    return OfflinePreLearner.for_algorithm(
        job.algo, replace(data.spec, statistics=statistics), **settings
    )


def _adopt_spaces(data: OfflineData, earlier: DataSpec) -> None:
    def refuse(what: str, was: object, now: object) -> InputError:
        return InputError(f"--init-from: that run has {what} {was}, but this data has {now}.")

    observations, actions = data.spec.observations, data.spec.actions
    known, names = earlier.observations.vocabularies, [field.name for field in observations.fields]
    if (observations.size, observations.vocabularies.keys()) != (
        earlier.observations.size,
        known.keys(),
    ):
        raise refuse("observations of", earlier.observations, observations)
    earlier_names = [field.name for field in earlier.observations.fields]
    if names != earlier_names and sorted(names) == sorted(earlier_names):
        raise refuse("the columns in the order", listing(earlier_names), listing(names))
    for position, words in observations.vocabularies.items():
        if not set(words) <= set(known[position]):
            raise refuse("the categories", listing(known[position]), listing(words))

    adopted = earlier.actions
    if isinstance(actions, Discrete) and isinstance(adopted, Discrete):
        if not set(actions.labels) <= set(adopted.labels):
            raise refuse("the actions", listing(adopted.labels), listing(actions.labels))
    elif (
        isinstance(actions, Continuous)
        and isinstance(adopted, Continuous)
        and actions.size == adopted.size
    ):
        adopted = replace(adopted, logged_normalized=actions.logged_normalized)
        data.warnings += bounds_warnings(data.spec.statistics.action, adopted, "the earlier run")
    else:
        raise refuse("actions that are", adopted, actions)
    data.spec = replace(data.spec, observations=earlier.observations, actions=adopted)
