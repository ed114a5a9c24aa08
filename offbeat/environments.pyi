from offbeat.core.environments import *  # noqa: F403
