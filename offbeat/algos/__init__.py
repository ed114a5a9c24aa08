"""One file an algorithm, and the table that names them."""

from offbeat.algos.base import Algorithm
from offbeat.algos.bc import BC
from offbeat.algos.iql import IQL
from offbeat.algos.marwil import MARWIL

ALGORITHMS: dict[str, type[Algorithm]] = {
    "bc": BC,
    "marwil": MARWIL,
    "iql": IQL,
}
