"""What a run's record says besides its settings and metrics."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePosixPath

import numpy as np
import torch

from offbeat import __version__
from offbeat.algos.acting import decide
from offbeat.algos.nets.observation import with_observations
from offbeat.core.spaces import Continuous, choices_of, entry_names
from offbeat.datasets.inspection import describe_data
from offbeat.datasets.offline_data import OfflineData
from offbeat.learners.feeding.batches import ToTensors
from offbeat.tracking.run_files import ActionShares, DatasetRecord, Facts
from offbeat.training.engine import Engine

_PACKAGES = ("torch", "ray", "mlflow", "numpy", "pyarrow", "gymnasium")
_SAMPLE_ROWS, _MOST_PARTS, _MOST_LABELS, _BINS = 2048, 9, 20, 10


def gather_facts(data: OfflineData) -> Facts:
    datasets = tuple(
        DatasetRecord(
            PurePosixPath(each.sources[0]).name or each.sources[0],
            each.sources[0],
            each.digest,
            asdict(each.accounting),
        )
        for each in data.manifests
    )
    lines = tuple(describe_data(data))
    return Facts(_versions(), datasets, lines, tuple(data.warnings), data.return_mean)


def compare_actions(engine: Engine) -> tuple[ActionShares, ...]:
    """The logged actions and the policy's, on a sample of the training rows."""
    policy, sample = engine.saved.policy, engine.streams[0].peek(_SAMPLE_ROWS)
    if "action" not in sample or policy.algorithm.initial_state(policy.spec):
        return ()
    batch = with_observations(ToTensors(policy.algorithm, policy.spec, torch.device("cpu"))(sample))
    chosen = decide(policy.algorithm, policy.spec, policy.networks, batch["obs"])[0].mode()
    both = np.stack([each.numpy().reshape(len(each), -1) for each in (batch["action"], chosen)])
    space, parts = policy.spec.actions, []
    if policy.scalers.action:
        both = policy.scalers.action.invert(both)
    for index, name in enumerate(entry_names(engine.data.manifests[0].action_fields)[:_MOST_PARTS]):
        codes = both[..., index]
        if isinstance(space, Continuous):
            edges = np.linspace(space.low[index], space.high[index], _BINS + 1)
            labels = [f"{edges[n]:.3g} to {edges[n + 1]:.3g}" for n in range(_BINS)]
            codes = np.digitize(codes, edges[1:-1])
        else:
            labels = list(map(str, choices_of(space)[index].labels))
        shares = np.stack([np.bincount(each, minlength=len(labels)) / len(each) for each in codes])
        shown = np.sort(np.argsort(-shares.sum(0), kind="stable")[:_MOST_LABELS])
        logged, learned = map(tuple, shares[:, shown].tolist())
        parts.append(ActionShares(name, tuple(labels[n] for n in shown), logged, learned))
    return tuple(parts)


@cache
def _versions() -> dict[str, str]:
    """With the commit of the working folder, which holds the user's job files and modules."""
    found = {"offbeat": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
        found["git_commit"] = done.stdout.strip()
    return found
