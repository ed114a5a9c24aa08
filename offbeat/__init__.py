"""offbeat: logged decisions in, a policy you can ship out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offbeat.datasets.logs import Log as Log
    from offbeat.datasets.offline_data import OfflineData as OfflineData
    from offbeat.errors import InputError as InputError
    from offbeat.errors import TrainingError as TrainingError
    from offbeat.learners.group import LearnerGroup as LearnerGroup
    from offbeat.learners.learner import TorchLearner as TorchLearner
    from offbeat.policy.export import export_policy as export_policy
    from offbeat.policy.policy import Policy as Policy
    from offbeat.policy.storage import load_policy as load_policy
    from offbeat.prelearners.prelearner import OfflinePreLearner as OfflinePreLearner
    from offbeat.training.building import build_trainer as build_trainer
    from offbeat.training.callbacks import Callback as Callback
    from offbeat.training.job import Job as Job
    from offbeat.training.trainer import Trainer as Trainer
    from offbeat.workflows.selection import select as select
    from offbeat.workflows.sweep import Sweep as Sweep

__version__ = "0.1.0"

# Resolved on first use: serving a policy never imports Ray, and a reader never imports torch.
_HOMES = {
    "Callback": "training.callbacks",
    "InputError": "errors",
    "Job": "training.job",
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
    "export_policy": "policy.export",
    "load_policy": "policy.storage",
    "select": "workflows.selection",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'offbeat' has no attribute {name!r}")
    return getattr(import_module(f"offbeat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
