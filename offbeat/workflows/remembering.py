"""Opening a log as the runs that are to be judged on it read theirs."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from offbeat.datasets.inspection import labelled
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions, as_flags, merged
from offbeat.datasets.storage.places import Place, absolute_name
from offbeat.datasets.storage.store import is_store
from offbeat.errors import InputError, MissingColumn, printable
from offbeat.training.config.remembered import data_options_of

logger = logging.getLogger(__name__)

_Settings = dict[str, Any]
_FORMING_EPISODES = ("max_gap", "episode_per_file", "chain", "one_step", "axes", "reset_rows")
_ROLES_OF_EPISODES = ("episode", "step", "time", "start", "done", "terminated", "truncated")


class Opened(NamedTuple):
    data: OfflineData
    env: str | None
    options: _Settings
    warnings: list[str]


def open_as_remembered(
    source: Any, jobs: Sequence[_Settings], env: str | None, given: _Settings
) -> Opened:
    """`given` goes over the options of the first job that trained on this log, or else of any."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    is_list = isinstance(paths, list | tuple)
    is_named = is_list and all(isinstance(path, str | os.PathLike) for path in paths)
    names = [absolute_name(os.fspath(path)) for path in paths] if is_named else []
    trained_here = [job for job in jobs if names and _sources(job) == names]
    job = next(iter(trained_here or jobs), {})
    is_prepared = len(names) == 1 and is_store(Place.parse(paths[0]))
    remembered = data_options_of(job) if job and (trained_here or not is_prepared) else {}
    env, options = env or job.get("env"), merged(remembered, given)
    try:
        opened = Opened(OfflineData(source, env=env, **options), env, options, [])
    except MissingColumn as error:
        if trained_here or not remembered:
            raise
        if own := _as_offbeat_wrote_it(source, env, remembered, given, error):
            return own
        # Such as a log that offbeat recorded, whose columns have the usual names.
        with suppress(InputError):
            warning = f"The log is read without the run's data options. {error}"
            return Opened(OfflineData(source, env=env, **given), env, given, [warning])
        raise MissingColumn(f"{error} That option is the run's, and a flag overrides it.") from None
    if shown := {name: value for name, value in remembered.items() if name != "rules"}:
        logger.info("%s", labelled("From the run", printable(as_flags(shown), 400)))
    if options.get("rules") == 1 and not is_prepared:
        are_all_old = all(data_options_of(each).get("rules") == 1 for each in jobs)
        opened = _by_current_rules(source, opened, must_stay=bool(trained_here) and are_all_old)
    if remembered.get("normalized_actions") and not (trained_here or given.get("raw_actions")):
        opened.warnings.append(
            "The log's actions are taken as normalized, as the run's were. If they are in the "
            "environment's units, pass --raw-actions."
        )
    if any(each.get("holdout") and _forms_other_episodes(each, opened) for each in trained_here):
        opened.warnings.append(
            "The log may be cut into other episodes than a run trained on, so some of those that "
            "count as held out may have been trained on, which flatters a policy."
        )
    return opened


def _as_offbeat_wrote_it(
    source: Any, env: str | None, remembered: _Settings, given: _Settings, error: MissingColumn
) -> Opened | None:
    """`serve` and `predict` keep the observation's names, but may use the usual ones otherwise."""
    columns = dict(remembered.get("columns", {}))
    for roles in (("propensity", "log_propensity"), ("action",)):
        if not [columns.pop(role) for role in roles if role in columns]:
            continue
        options = merged(remembered | {"columns": columns}, given)
        with suppress(InputError):
            data = OfflineData(source, env=env, **options)
            warning = f"The {roles[0]} column is looked for by its usual names. {error}"
            return Opened(data, env, options, [warning])
    return None


def _by_current_rules(source: Any, old: Opened, must_stay: bool) -> Opened:
    """A run of release 0.1.0 keeps its reading where its holdout or its policy depends on that."""
    options: _Settings = old.options | {"rules": 2}
    with suppress(InputError):
        data = OfflineData(source, env=old.env, **options)
        if data.digest == old.data.digest:
            return old
        if not must_stay and data.spec.observations.is_laid_out_like(old.data.spec.observations):
            return Opened(data, old.env, options, [])
    old.warnings.append(
        "The log is read as release 0.1.0 read it, since that made the run. This release reads it "
        "otherwise, as `offbeat inspect` shows, so the earlier reading may be wrong. Train anew."
    )
    return old


def _forms_other_episodes(job: _Settings, opened: Opened) -> bool:
    own = {
        name: value for name, value in opened.options.items() if name in DataOptions.model_fields
    }
    then, now = DataOptions(**data_options_of(job)), DataOptions(**own)
    if then.one_step and now.one_step:
        return then.axes != now.axes
    [manifest, *_] = opened.data.manifests
    return (
        any(getattr(then, name) != getattr(now, name) for name in _FORMING_EPISODES)
        or any(then.columns.get(role) != now.columns.get(role) for role in _ROLES_OF_EPISODES)
        or (then.rules != now.rules and bool(manifest.notes or manifest.recognised))
        # A filter moves no episode that has an id of its own to the other side.
        or (then.where != now.where and bool(now.max_gap or "episode" not in manifest.columns))
    )


def _sources(job: _Settings) -> list[str] | None:
    source = job.get("data", {}).get("source")
    return list(map(absolute_name, source)) if isinstance(source, list) else None
