"""One file an algorithm, and the table that names them."""

from offbeat._moved import formerly_here
from offbeat.algos.awac import AWAC
from offbeat.algos.base import Algorithm
from offbeat.algos.bc import BC
from offbeat.algos.bcq import BCQ
from offbeat.algos.cql import CQL
from offbeat.algos.iql import IQL
from offbeat.algos.marwil import MARWIL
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

__getattr__ = formerly_here()
