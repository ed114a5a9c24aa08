"""One file an algorithm, and the tables that name them."""

from offbeat._moved import formerly_here
from offbeat.algos.awac import AWAC
from offbeat.algos.base import Algorithm
from offbeat.algos.bc import BC
from offbeat.algos.bcq import BCQ
from offbeat.algos.cql import CQL
from offbeat.algos.dt import DecisionTransformer
from offbeat.algos.flow_bc import FlowBC
from offbeat.algos.fql import FQL
from offbeat.algos.ifql import IFQL
from offbeat.algos.iql import IQL
from offbeat.algos.marwil import MARWIL
from offbeat.algos.one_step.dr import DoublyRobust
from offbeat.algos.one_step.regression import Regression
from offbeat.algos.one_step.tree import PolicyTree
from offbeat.algos.rebrac import ReBRAC
from offbeat.algos.spibb import SPIBB
from offbeat.algos.td3awr import TD3AWR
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
    "flowbc": FlowBC,
    "ifql": IFQL,
    "fql": FQL,
    "td3awr": TD3AWR,
    "dt": DecisionTransformer,
    "spibb": SPIBB,
}
# These fit themselves, and so are not for a `TorchLearner`.
ONE_STEP: dict[str, type[Algorithm]] = {
    "regression": Regression,
    "dr": DoublyRobust,
    "tree": PolicyTree,
}

__getattr__ = formerly_here()
