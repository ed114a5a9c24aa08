from offbeat.datasets.logs import Log as Log
from offbeat.datasets.offline_data import OfflineData as OfflineData
from offbeat.errors import InputError as InputError
from offbeat.errors import TrainingError as TrainingError
from offbeat.learners.group import LearnerGroup as LearnerGroup
from offbeat.learners.learner import TorchLearner as TorchLearner
from offbeat.policy.export import export_policy as export_policy
from offbeat.policy.policy import Policy as Policy
from offbeat.policy.policy import load_policy as load_policy
from offbeat.prelearners.prelearner import OfflinePreLearner as OfflinePreLearner
from offbeat.training.building import build_trainer as build_trainer
from offbeat.training.callbacks import Callback as Callback
from offbeat.training.config.job import Job as Job
from offbeat.training.trainer import Trainer as Trainer
from offbeat.workflows.explanation import explain as explain
from offbeat.workflows.promotion import promote as promote
from offbeat.workflows.selection import select as select
from offbeat.workflows.sweep import Sweep as Sweep

__version__: str
