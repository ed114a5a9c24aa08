from offbeat.algos.nets.encoders import *  # noqa: F403
