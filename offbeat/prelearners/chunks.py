"""The transform that makes the next several actions one."""

from dataclasses import dataclass, replace

import numpy as np

from offbeat.core.spaces import Continuous
from offbeat.core.spec import DataSpec
from offbeat.errors import SettingError
from offbeat.prelearners.episodes import Episodes
from offbeat.prelearners.returns import NStep
from offbeat.prelearners.transforms import Transform, refuse_after

LONGEST_CHUNK = 64


@dataclass(frozen=True)
class Chunk(Transform):
    """Make each action the next `length`, end to end, and each row span those steps.

    Past an episode's end its last action is repeated, so that the rows with its final rewards stay.
    A critic is given every action that led to its reward, so its target has no off-policy bias.
    """

    length: int

    def __post_init__(self) -> None:
        if not 1 <= self.length <= LONGEST_CHUNK:
            raise _refusal(f"it should be from 1 to {LONGEST_CHUNK}, not {self.length}.")

    def __call__(self, episodes: Episodes, spec: DataSpec) -> Episodes:
        refuse_after(episodes, "steps", "Chunk", "NStep")
        refuse_after(episodes, "next_action", "Chunk", "NextAction")
        ahead = np.arange(len(episodes))[:, None] + np.arange(self.length)
        rows = np.minimum(ahead, episodes.last_of(episodes.has_action)[:, None])
        width = self.length * int(np.prod(episodes["action"].shape[1:]))
        action = episodes["action"].take(rows, axis=0).reshape(len(episodes), width)
        return NStep(self.length)(episodes.with_columns(action=action), spec)

    def seen_as(self, spec: DataSpec) -> DataSpec:
        if spec.actions.kind in ("mixed", "candidates"):
            raise _refusal(f"a chunk cannot be made of these actions, which are {spec.actions}.")
        if spec.has_masks:
            raise _refusal("the log has action masks, which are not known for the steps ahead.")
        if spec.limits and not isinstance(spec.actions, Continuous):
            raise _refusal("limits on discrete actions apply to one choice at a time.")
        return replace(spec, chunk=self.length)


def _refusal(problem: str) -> SettingError:
    return SettingError(("prelearner", "chunk"), problem)
