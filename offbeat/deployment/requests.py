"""A server's answers, apart from HTTP and Ray."""

import hashlib
import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.core.offers import Offers
from offbeat.deployment import decision_log
from offbeat.deployment.queries import MOST_OFFERED as MOST_OFFERED
from offbeat.deployment.queries import MOST_ROWS as MOST_ROWS
from offbeat.deployment.queries import Parser
from offbeat.deployment.queries import Query as Query
from offbeat.deployment.shortcut import QuickActor
from offbeat.errors import InputError, printable
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import each_row
from offbeat.policy.observations import Rows
from offbeat.policy.policy import NO_DENSITY, Policy, Seed

_Lists = dict[str, list[Any]]  # each with an entry for every row
_Decided = tuple[_Lists, _Lists] | str  # a query's columns and its next state, or else a cause
_TOO_LARGE = "The observation is too large: the policy's action is not finite."
_FURTHEST = 1e15  # standard deviations. Beyond, a network may overflow into an arbitrary choice


class Responder:
    """`version` names the policy in the log. By default it is a digest of the weights."""

    def __init__(
        self,
        policy: Policy,
        sample: bool,
        log: Path | None,
        seed: Seed = None,
        version: str | None = None,
    ) -> None:
        self.policy, self._sample, self._log = policy, sample or policy.explores > 0, log
        self._seed, self._parser = seed, Parser(policy)
        if sample and not policy.has_density:
            raise InputError(
                f"--sample gives each action's propensity, but {NO_DENSITY}. "
                "Serve its greedy actions, without --sample."
            )
        weights = b"".join(each.tobytes() for each in policy.weights().values())
        self.version = version or hashlib.sha256(weights).hexdigest()[:12]
        self._largest = _largest_numbers(policy)
        self._quick = None if self._sample else QuickActor.of(policy)

    def parse(self, body: bytes) -> Query:
        return self._parser.parse(body)

    def gains_by_batching(self, query: Query) -> bool:
        return not (self._quick and query.is_plain)

    def answer(self, queries: Sequence[Query]) -> list[dict[str, Any]]:
        """A query that fails gets an "error", and spoils no other. The log is written first."""
        answers, lines = list[dict[str, Any]](), list[str]()
        for query, decided in zip(queries, self._apart_if_need_be(queries), strict=True):
            if isinstance(decided, str):
                answers.append({"error": decided})
                continue
            (part, state), rows = decided, 0 if query.is_single else slice(None)
            if self._log:
                part["decision_id"] = [os.urandom(16).hex() for _ in query.numbers]
                lines += decision_log.lines_of(self.policy, self.version, query, part)
            answers.append({name: values[rows] for name, values in part.items()})
            if state:
                answers[-1]["state"] = {name: values[rows] for name, values in state.items()}
        if self._log and lines:
            decision_log.append(self._log, "".join(lines).encode())
        return answers

    @cached_property
    def _random(self) -> np.random.Generator:
        """Made on first use, so that replicas do not share one stream."""
        return np.random.default_rng(self._seed)

    def _apart_if_need_be(self, queries: Sequence[Query]) -> list[_Decided]:
        if self._quick and len(queries) == 1 and queries[0].is_plain:
            action = self._quick.greedy(queries[0].numbers[0, 0])
            return [_TOO_LARGE if action is None else ({"action": [action]}, {})]
        try:
            return self._decided(queries)
        except Exception as error:  # a user's own network can fail in any way
            if len(queries) > 1:
                return [each for query in queries for each in self._apart_if_need_be([query])]
            if isinstance(error, OverflowError):
                return [_TOO_LARGE]
            return [f"The policy cannot act on this observation: {printable(str(error), 200)}"]

    def _decided(self, queries: Sequence[Query]) -> list[_Decided]:
        policy, numbers = self.policy, np.concatenate([query.numbers for query in queries])
        if np.count_nonzero(np.abs(numbers) > self._largest):
            raise OverflowError
        rows = Rows.of_windows(numbers, np.concatenate([query.pixels for query in queries]))
        mask = None
        if any(query.mask is not None for query in queries):
            every = np.ones((len(numbers), policy.spec.actions.size), bool)
            masks = [every[: len(q.numbers)] if q.mask is None else q.mask for q in queries]
            mask = np.concatenate(masks)
        state = {
            name: np.concatenate([query.state[name] for query in queries])
            for name in policy.first_state
        }
        offers = [query.offers for query in queries if query.offers is not None]
        given: dict[str, Any] = {
            "state": state,
            "candidates": Offers.joined(offers) if offers else None,
        }
        actions, later = policy.step(rows, mask, not self._sample, self._random, **given)
        columns: _Lists = {"action": each_row(actions)}
        if self._sample:
            columns["log_propensity"] = policy.log_propensity(rows, actions, mask, **given).tolist()
        for name, first in policy.first_state.items():
            if name != PREVIOUS and first.isnan().any():  # there NaN stands for "not known"
                later[name] = decision_log.with_nulls(later[name])
        found, start = list[_Decided](), 0
        for query in queries:
            own = slice(start, start := start + len(query.numbers))
            part = {name: values[own] for name, values in columns.items()}
            found.append((part, {name: values[own].tolist() for name, values in later.items()}))
        try:
            json.dumps(found, allow_nan=False)
        except ValueError:
            raise OverflowError from None
        return found


def _largest_numbers(policy: Policy) -> np.ndarray:
    size, scaler = policy.spec.observations.raw_size or 1, policy.scalers.obs
    if not scaler:
        return np.full(size, _FURTHEST)
    largest = np.abs(scaler.shift) + _FURTHEST * np.array(scaler.scale)
    largest[[position for position, *_ in scaler.fences]] = np.inf
    return np.asarray(largest[:size])
