"""The data options that a run was trained with, for the commands that come after it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from offbeat.datasets.options import DataOptions, merged
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.store import PreparedStore
from offbeat.errors import InputError
from offbeat.policy.storage import folder_of, run_holding
from offbeat.training.config.job_files import read_yaml


def data_options_of(job: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say something, from a stored job's settings."""
    data = job.get("data") or {}
    own = {name: value for name, value in data.items() if name in DataOptions.model_fields}
    own.setdefault("rules", 1)  # release 0.1.0 stored none
    options = merged(_options_of_store(data.get("source")), DataOptions(**own).given)
    # Neither says how to read a log. What was held out is among the run's facts.
    return {name: value for name, value in options.items() if name not in ("keep", "holdout_after")}


def _options_of_store(source: Any) -> dict[str, Any]:
    """Those that a store was converted with, if the run's log is one on this machine."""
    if isinstance(source, list) and len(source) == 1 and "://" not in source[0]:
        with suppress(InputError, OSError):
            return PreparedStore.open(Place.parse(source[0])).manifest.options.given
    return {}


def stored_job(policy: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of the run that is or holds this policy or checkpoint; empty if none does."""
    run = run_holding(folder_of(policy).absolute())
    return read_yaml(run / "job.yaml") if run and (run / "job.yaml").is_file() else {}


def has_first_rules(stored: Path) -> bool:
    """Whether this job or sweep file is of a run whose log is read as release 0.1.0 read it."""
    data = read_yaml(stored).get("data") if stored.is_file() else None
    return isinstance(data, Mapping) and data.get("rules", 1) == 1
