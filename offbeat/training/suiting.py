"""Filling in the settings that a job leaves open, from what its log is like."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from offbeat.algos.nets.encoders import Waves
from offbeat.algos.suiting import WAVES, Suited
from offbeat.core.scalers import unit_rewards
from offbeat.core.spec import DataSpec
from offbeat.core.traits import Traits
from offbeat.datasets.inspection import labelled
from offbeat.policy.policy import Policy
from offbeat.training.config.job import Job

logger = logging.getLogger(__name__)

_UNITS: Suited = {"prelearner.reward_scale": None, "prelearner.reward_shift": 0.0}  # by default


def suited_job(
    job: Job,
    traits: Callable[[], Traits],
    spec: DataSpec,
    stored: Mapping[str, Any] | None = None,
    origin: Policy | None = None,
) -> Job:
    """A run that resumes keeps what was `stored` with it, whatever the rules have become since."""
    if job.suited is not None and not _has_measured_units(job):
        return job
    settings = job.prelearner
    has_own_rewards = settings.transforms or settings.subclass or settings.module_use
    if stored is not None:
        found = dict(stored.get("suited") or {})
    elif job.algo.has_suited_defaults and not has_own_rewards:
        found = job.algo.suited_to(traits(), spec)
    else:
        found = {}
    if origin and stored is None:
        found = _as_in(origin, found)
    if job.suited is not None:
        # Another log's shift could make ending an episode the goal, so the units are taken afresh.
        units = {key: found[key] for key in _UNITS if key in found}
        kept = {key: value for key, value in job.suited.items() if key not in _UNITS}
        return with_settings(job, _UNITS | units).model_copy(update={"suited": kept | units})
    if settings.chunk > 1:
        found.pop("prelearner.n_step", None)
    if not settings.scale_rewards or any(map(job.gives, _UNITS)):
        found = {key: value for key, value in found.items() if key not in _UNITS}
    found = {key: value for key, value in found.items() if not job.gives(key)}
    return with_settings(job, found).model_copy(update={"suited": found})


def _has_measured_units(job: Job) -> bool:
    """Whether the rewards' units are still those that an earlier run measured on its log."""
    measured = {key: (job.suited or {}).get(key, usual) for key, usual in _UNITS.items()}
    now = job.prelearner.reward_scale, job.prelearner.reward_shift
    return measured != _UNITS and tuple(measured.values()) == now


def with_settings(job: Job, settings: Mapping[str, Any]) -> Job:
    """For dotted keys that are known to be good. The rest stays the very same objects."""

    def under(group: str) -> dict[str, Any]:
        return {key.partition(".")[2]: v for key, v in settings.items() if key.startswith(group)}

    return job.model_copy(
        update={
            **{key: value for key, value in settings.items() if "." not in key},
            "algo": replace(job.algo, **own) if (own := under("algo.")) else job.algo,
            "prelearner": job.prelearner.model_copy(update=under("prelearner.")),
        }
    )


def announce_suited(job: Job) -> None:
    if job.suited:
        rounded = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in job.suited.items()}
        shown = (f"{key}={value}" for key, value in rounded.items())
        logger.info("%s", labelled("Defaults", f"suited to this log: {', '.join(shown)}"))


def _as_in(origin: Policy, found: Suited) -> Suited:
    """The weights that a run starts from fix its networks' inputs, and its values' units."""
    found = {k: v for k, v in found.items() if k not in ("algo.encoder", *_UNITS)}
    if origin.algorithm.encoder is Waves:
        found["algo.encoder"] = WAVES
    scaler, is_known = origin.scalers.reward, origin.spec.statistics.reward.count
    if scaler and is_known and scaler != unit_rewards(origin.spec):
        found |= dict(zip(_UNITS, (scaler.scale[0], scaler.shift[0]), strict=True))
    return found
