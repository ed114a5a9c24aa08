"""Blocks of episodes to flat training columns."""

from offbeat.prelearners.chunks import Chunk
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.observing import Embed, History, Relabel
from offbeat.prelearners.prelearner import OfflinePreLearner
from offbeat.prelearners.returns import NStep, ReturnToGo
from offbeat.prelearners.transforms import (
    NextAction,
    ScaleActions,
    ScaleObservations,
    ScaleRewards,
    Transform,
)

__all__ = [
    "Chunk",
    "Embed",
    "Episodes",
    "History",
    "NStep",
    "NextAction",
    "OfflinePreLearner",
    "Relabel",
    "ReturnToGo",
    "ScaleActions",
    "ScaleObservations",
    "ScaleRewards",
    "Transform",
]
