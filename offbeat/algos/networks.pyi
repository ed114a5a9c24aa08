from offbeat.algos.nets.networks import *  # noqa: F403
