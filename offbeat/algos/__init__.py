"""One file an algorithm, and the tables that name them."""

from offbeat._moved import formerly_here
from offbeat.algos.awac import AWAC
from offbeat.algos.base import Algorithm
from offbeat.algos.bc import BC
from offbeat.algos.bcq import BCQ
from offbeat.algos.cql import CQL
from offbeat.algos.iql import IQL
from offbeat.algos.marwil import MARWIL
from offbeat.algos.one_step.dr import DoublyRobust
from offbeat.algos.one_step.regression import Regression
from offbeat.algos.one_step.tree import PolicyTree
from offbeat.algos.rebrac import ReBRAC
from offbeat.algos.td3bc import TD3BC

ALGORITHMS: dict[str, type[Algorithm]] = {
    "bc": BC,
    "marwil": MARWIL,
    "iql": IQL,
    "cql": CQL,
    "td3bc": TD3BC,
    "awac": AWAC,
    "rebrac": ReBRAC,
    "bcq": BCQ,
}
# These fit themselves, and so are not for a `TorchLearner`.
ONE_STEP: dict[str, type[Algorithm]] = {
    "regression": Regression,
    "dr": DoublyRobust,
    "tree": PolicyTree,
}

__getattr__ = formerly_here()
