"""offbeat: logged decisions in, a policy you can ship out."""

import sys
from importlib import import_module
from typing import Any

from offbeat._moved import Redirect, formerly_here

__version__ = "0.1.0"

# Resolved on first use: serving a policy never imports Ray, and a reader never imports torch.
_HOMES = {
    "Callback": "training.callbacks",
    "InputError": "errors",
    "Job": "training.config.job",
    "LearnerGroup": "learners.group",
    "Log": "datasets.logs",
    "OfflineData": "datasets.offline_data",
    "OfflinePreLearner": "prelearners.prelearner",
    "Policy": "policy.policy",
    "TorchLearner": "learners.learner",
    "Sweep": "workflows.sweep",
    "Trainer": "training.trainer",
    "TrainingError": "errors",
    "build_trainer": "training.building",
    "explain": "workflows.explanation",
    "export_policy": "policy.export",
    "load_policy": "policy.policy",
    "promote": "workflows.promotion",
    "select": "workflows.selection",
}
__all__ = list(_HOMES)

sys.meta_path.insert(0, Redirect())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return formerly_here()(name)
    return getattr(import_module(f"offbeat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
