"""Checking an algorithm, and its stream, against what the learner relies on."""

import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from offbeat.algos.base import Algorithm, Phase
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, suggestion

logger = logging.getLogger(__name__)

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def check_contract(
    algorithm: Algorithm,
    spec: DataSpec,
    networks: Mapping[str, nn.Module],
    phases: Sequence[Phase],
    total: int | None,
) -> None:
    try:
        _check_networks(networks)
        for phase in phases:
            _check_phase(phase, networks)
            if total and phase.start >= total:
                logger.warning(
                    "The phase %s never runs: the job ends before its start.", phase.name
                )
        optimisers = [(phase.name, name) for phase in phases for name in phase.trains]
        if twice := [pair[0] for pair in optimisers if optimisers.count(pair) > 1]:
            raise InputError(f"two phases are named {twice[0]}.")
        for name, target in algorithm.targets().items():
            known = [*networks, *algorithm.targets()]
            _check_known(f"the target {name} follows", target.source, known)
        _check_acting(algorithm, spec)
    except InputError as error:
        raise InputError(f"In the algorithm {algorithm.name}, {error}") from None


def check_stream(algorithm: Algorithm, spec: DataSpec, prelearner: Any) -> None:
    advice = "Use OfflinePreLearner.for_algorithm(algorithm, spec)."
    if prelearner.top_fraction == 1 != getattr(algorithm, "top_fraction", 1):
        raise InputError(
            f"The algorithm has a top_fraction, but the stream holds every episode. {advice}"
        )
    discounts = {"discount", "return_to_go"} & set(algorithm.columns())
    if discounts and prelearner.gamma != algorithm.gamma:
        raise InputError(
            f"The stream discounts by {prelearner.gamma}, but the algorithm's gamma is "
            f"{algorithm.gamma}. {advice}"
        )
    made, built = prelearner.spec.observations, spec.observations
    if (made.history, made.embedding) != (built.history, built.embedding):
        raise InputError("The stream changes observations: build the learner from prelearner.spec.")
    if prelearner.spec.chunk != spec.chunk:
        raise InputError("The stream's chunks differ: build the learner from prelearner.spec.")


def by_row(phase: Phase, name: str, values: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """A loss's values with the rows on the last axis. Others would broadcast against weights."""
    rows = len(batch["obs"])
    if values.shape[-1:] == (rows,) or (not values.ndim and "weight" not in batch):
        return values
    if values.shape[-2:] == (rows, 1):
        return values.squeeze(-1)
    raise InputError(
        f"In the phase {phase.name}, {name} has the shape {tuple(values.shape)}. "
        f"Its last axis has to be that of the batch's {rows} rows."
    )


class _Absent(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


class Columns(dict[str, Any]):
    """A loss's batch, which names the phase that reads a column that is not there."""

    def __init__(self, phase: Phase, columns: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self._phase = phase

    def __missing__(self, name: str) -> Any:
        raise _Absent(
            f"The phase {self._phase.name} reads {name!r}. That is not in columns() or "
            "extra_columns(), and no earlier phase of this update shares it."
        )


def _check_networks(networks: Mapping[str, nn.Module]) -> None:
    owners: dict[nn.Parameter, tuple[str, str]] = {}
    for name, network in networks.items():
        for path, parameter in network.named_parameters(name):
            owner, first_path = owners.setdefault(parameter, (name, path))
            if owner != name and parameter.requires_grad:
                raise InputError(
                    f"the networks {owner} and {name} share a parameter ({first_path} and {path}). "
                    "Make the shared part a network of its own, and name it in Phase.trains."
                )
        for path, module in network.named_modules(prefix=name):
            tracks = getattr(module, "track_running_stats", False)
            if module.training and (tracks or isinstance(module, _BATCH_NORMS)):
                raise InputError(
                    f"{path} is a {type(module).__name__}. Batch normalisation would let held-out "
                    "rows change the weights. Use LayerNorm or GroupNorm, or freeze it by eval()."
                )


def _check_phase(phase: Phase, networks: Mapping[str, nn.Module]) -> None:
    subject = f"the phase {phase.name}"
    rules = {
        "a network to train": bool(phase.trains),
        "a period of at least 1": phase.period >= 1,
        "a start of at least 0": phase.start >= 0,
        "a stop that is not before its start": phase.stop is None or phase.stop >= phase.start,
        "a clip_norm above 0": phase.clip_norm is None or phase.clip_norm > 0,
        "a warmup of at least 0": all(adam.warmup >= 0 for adam in phase.trains.values()),
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{subject} needs {rule}.")
    for name in phase.trains:
        _check_known(f"{subject} trains", name, networks)
        if not any(parameter.requires_grad for parameter in networks[name].parameters()):
            raise InputError(f"{subject} trains {name}, which has no trainable parameter.")


def _check_known(subject: str, name: str, networks: Collection[str]) -> None:
    if name not in networks:
        raise InputError(f"{subject} {name!r}, which is no network. {suggestion(name, networks)}")


def _check_acting(algorithm: Algorithm, spec: DataSpec) -> None:
    declared = {"noise": algorithm.acting_noise(spec), "state": algorithm.initial_state(spec)}
    given = [name for name, entries in declared.items() if entries]
    try:
        inspect.signature(algorithm.act).bind("nets", "obs", **dict.fromkeys(given))
    except TypeError:
        call = ", ".join(["nets", "obs", *given])
        raise InputError(
            f"act has to take ({call}), going by acting_noise and initial_state."
        ) from None
