"""The terms on which a challenger meets a champion: the rows, the reward and the risk."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.errors import InputError, printable
from offbeat.tracking.registry import ModelName, Registry
from offbeat.tracking.run_files import RunFiles
from offbeat.training.config.remembered import data_options_of
from offbeat.workflows.holdouts import FLATTERED, MAY_FLATTER, reward_of
from offbeat.workflows.questions import SelectSettings

_TEST = "offbeat.test."  # it begins the names of a champion's tags


class Challenge:
    """The nth test of a champion gets the share 1 / (n (n + 1)) of the risk. Those add up to 1."""

    level: float

    def __init__(
        self,
        registry: Registry,
        target: ModelName,
        champion: Any,
        digest: str,
        settings: SelectSettings,
        risk: float,
    ) -> None:
        self._registry, self._target, self._champion = registry, target, champion
        self._digest, self._settings, self._risk = digest, settings, risk

    def admit(self, log: OfflineData, warnings: list[str]) -> None:
        if any(FLATTERED in each for each in warnings):
            raise InputError(
                "The log has no rows that neither policy trained on, so it cannot say which is "
                "better. Train with --holdout and one split_seed throughout, or with "
                "--holdout-after, or give newer rows in --data."
            )
        doubts = [each for each in warnings if MAY_FLATTER in each]
        if doubts and "holdout" not in self._settings.assume:
            raise InputError(
                f"{doubts[0]} Give --data rows that neither policy has seen. If these are such "
                "rows, pass --assume holdout."
            )
        rows = [(each.store.manifest.digest, each.split) for each in log.members]
        question = self._digest, self._settings, rows, [each.options for each in log.manifests]
        prefix = f"{_TEST}{self._target.alias}."
        self._tag = prefix + hashlib.sha256(repr(question).encode()).hexdigest()[:16]
        tags = self._registry.tags(self._target.name, self._champion)
        # The same question on the same rows has the same answer, and is no further test.
        earlier = sum(name.startswith(prefix) for name in tags)
        self._number = int(tags[self._tag].split()[0]) if self._tag in tags else earlier + 1
        self.level = 1 - 2 * self._risk / (self._number * (self._number + 1))

    def count(self, verdict: str) -> dict[str, Any]:
        text = f"{self._number} {verdict}"
        self._registry.tag(self._target.name, self._champion, self._tag, text)
        return {"test": self._number, "level": self.level, "risk": self._risk}


def common_options(
    challenger: RunFiles, champion: RunFiles, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The log is read as the challenger read its own, but that must not choose the question."""
    if not champion.settings():
        return dict(given)
    own, other = (DataOptions(**data_options_of(e.settings())) for e in (challenger, champion))
    rewards = _definition(reward_of(challenger), own), _definition(reward_of(champion), other)
    asked = DataOptions(**{k: v for k, v in given.items() if k in ("columns", "derive")})
    is_stated = "reward" in asked.columns or reward_of(challenger) in asked.derive
    if all(rewards) and rewards[0] != rewards[1] and not is_stated:
        raise InputError(
            f"The challenger was trained for the reward {printable(rewards[0], 200)}, and the "
            f"champion for {printable(rewards[1], 200)}. Say which is to decide, with "
            "--column reward=NAME or --derive NAME=SQL."
        )
    shared = tuple(each for each in own.where if each in other.where)
    return ({} if shared == own.where else {"where": shared}) | dict(given)


def _definition(name: str | None, options: DataOptions) -> str:
    """The column, with the SQL behind it and any shift."""
    if name is None:
        return ""
    parts = [name]
    for made, sql in reversed(options.derive.items()):
        if re.search(rf"(?i)(?<!\w){re.escape(made)}(?!\w)", " ".join(parts)):
            parts.append(f"({made} = {sql})")
    shift = options.shift.get(name.removeprefix("-"))
    return " ".join(parts + [f"shifted by {shift}"] * bool(shift))
