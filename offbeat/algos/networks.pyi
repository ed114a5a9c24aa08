from offbeat.algos.nets.actors import *  # noqa: F403
from offbeat.algos.nets.networks import *  # noqa: F403
