"""A trained policy that carries a state, followed along the logged episodes.

At each logged step it has the state that those observations, actions and rewards would have left it
with. So it is a policy of the history, for which importance weights hold as they are. A chunk's
plan does not depend on what was logged since, and so Q can take it as one more part of the state.
Backing up whole logged chunks instead would credit blind play with the log's reactions.
"""

import numpy as np

from offbeat.algos.base import RECEIVED_REWARD, TAKEN_ACTION
from offbeat.core.spaces import Continuous, choices_of
from offbeat.core.spec import DataSpec
from offbeat.evaluation.trained import Arrays, Trained
from offbeat.policy.chunks import PLAN, PLAYED, no_plan
from offbeat.policy.policy import Policy, codes_of
from offbeat.prelearners.episodes import Episodes


class Carrying(Trained):
    follows_state = True

    def __init__(self, policy: Policy, spec: DataSpec, sample: bool, name: str) -> None:
        super().__init__(policy, spec, sample, name)
        self._first = {**policy.initial_state, **no_plan(policy.spec)}
        self.hides_state = bool(policy.initial_state)
        if (chunk := policy.spec.chunk) > 1:
            size = sum(each.size for each in choices_of(policy.spec.actions)) or spec.actions.size
            self.plan_size = (chunk - 1) * size + 1

    def choose(self, episodes: Episodes, prefix: str, random: np.random.Generator) -> np.ndarray:
        return self.decisions(episodes, random)["next_action" if prefix else "own_action"]

    def log_propensity(self, episodes: Episodes) -> np.ndarray:
        before = self.decisions(episodes, np.random.default_rng(0))
        return self._log_propensity(
            episodes, {name: before[f"state/{name}"] for name in self._first}
        )

    def _decisions(self, episodes: Episodes, random: np.random.Generator) -> Arrays:
        index, chunk = np.arange(len(episodes)), self._policy.spec.chunk
        begins = episodes.starts | (episodes.step == 0)
        afresh = begins | (episodes.step % chunk == 0) if chunk > 1 else begins
        age = index - np.maximum.accumulate(index * afresh)
        before = {n: np.repeat(v.numpy()[None], len(index), 0) for n, v in self._first.items()}
        if chunk > 1:  # a block may begin in mid-chunk, with rows that are only there to be seen
            before[PLAYED] = episodes.step.astype(np.int64)
        after = {name: values.copy() for name, values in before.items()}
        own, seen = np.zeros_like(episodes["action"]), self._seen(episodes, "")
        for rows in np.split(np.argsort(age, kind="stable"), np.cumsum(np.bincount(age))[:-1]):
            for name, values in before.items() if age[rows[0]] else ():
                values[rows] = after[name][rows - 1]
            own[rows], later = self._step(seen, rows, random, before)
            for name, values in (later | self._from_the_log(episodes, rows)).items():
                if name in after:
                    after[name][rows] = values

        # The next decision is the following row's, unless the log has no such row.
        following = {name: np.roll(values, -1, 0) for name, values in after.items()}
        next_action, last = np.roll(own, -1, 0), np.flatnonzero(np.append(begins[1:], True))
        next_action[last], later = self._step(self._seen(episodes, "next_"), last, random, after)
        for name, values in following.items():
            values[last] = later[name]
        found = {"own_action": own, "next_action": next_action}
        if chunk > 1:
            return found | {"plan": self._plan(after), "next_plan": self._plan(following)}
        needed = before if self.is_random and self.has_density else {}
        return found | {f"state/{name}": values for name, values in needed.items()}

    def _from_the_log(self, episodes: Episodes, rows: np.ndarray) -> Arrays:
        name = next(each for each in ("received", "raw_reward", "reward") if each in episodes)
        told = {RECEIVED_REWARD: episodes[name][rows]}
        if TAKEN_ACTION in self._first:
            policy, taken = self._policy, self._as_own(episodes["action"][rows])
            if isinstance(space := policy.spec.actions, Continuous):
                taken = policy.scalers.action.apply(taken) if policy.scalers.action else taken
            else:
                taken = codes_of(space, taken)
            told[TAKEN_ACTION] = taken.reshape(len(rows), *self._first[TAKEN_ACTION].shape)
        return told

    def _plan(self, state: Arrays) -> np.ndarray:
        plan, spec = state[PLAN], self._policy.spec
        left = -state[PLAYED] % spec.chunk
        if not isinstance(spec.actions, Continuous):
            is_planned = np.arange(spec.chunk - 1) < left[:, None]
            codes = zip(plan.transpose(2, 0, 1), choices_of(spec.actions), strict=True)
            plan = np.concatenate([c[..., None] == np.arange(of.size) for c, of in codes], -1)
            plan = plan & is_planned[..., None]
        parts = plan.reshape(len(plan), -1), 2 * left / spec.chunk - 1
        return np.column_stack(parts).astype(np.float32)
