"""A server's requests and answers, apart from HTTP and Ray."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import (
    MASK_KEY,
    CandidateSet,
    Field,
    ObservationSpace,
    field_offsets,
)
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing, suggestion
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import each_row, paths_of
from offbeat.policy.observations import Rows, mask_in, observation_rows, uncarried, windows
from offbeat.policy.policy import NO_DENSITY, Policy, Seed

MOST_ROWS, MOST_OFFERED = 10_000, 1_000_000  # in one request; the latter counts candidates
_LABELS = ("episode_id", "step")
_KEYS = ("obs", "mask", "state", "candidates", *_LABELS)
_ROWS = f"A request holds one observation, or a list of 1 to {MOST_ROWS:,}."
_STATE = (
    'needs "state": {} at an episode\'s first step, and after that the state of the last answer.'
)
_Lists = dict[str, list[Any]]  # each with an entry for every row


@dataclass(frozen=True)
class Query:
    """A request that has been checked, so that it cannot fail the batch that it joins."""

    numbers: np.ndarray  # (rows, history, numbers)
    pixels: np.ndarray
    mask: np.ndarray | None
    is_single: bool
    labels: dict[str, Any]  # the caller's, for the log
    state: Any = None  # of a policy that has one: its entries, for each row
    inputs: tuple[dict[str, Any], ...] = ()  # each row's raw cells, if columns were derived
    offers: Offers | None = None
    listed: Sequence[Any] = ()  # each row's candidates, as the caller gave them


class Responder:
    def __init__(self, policy: Policy, sample: bool, log: Path | None, seed: Seed = None) -> None:
        self._policy, self._sample, self._log = policy, sample or policy.explores > 0, log
        self._random = None if seed is None else np.random.default_rng(seed)
        if sample and not policy.has_density:
            raise InputError(
                f"--sample gives each action's propensity, but {NO_DENSITY}. "
                "Serve its greedy actions, without --sample."
            )

    def parse(self, body: bytes) -> Query:
        try:
            request = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not JSON: {error}") from None
        if isinstance(request, dict) and self._policy.spec.observations.is_empty:
            request.setdefault("obs", None)
        if not isinstance(request, dict) or "obs" not in request:
            raise InputError('The body must be a JSON object with the key "obs".')
        if unknown := sorted(request.keys() - set(_KEYS)):
            hint = suggestion(unknown[0], _KEYS)
            raise InputError(f"There is no key {unknown[0][:80]!r}. {hint}")
        try:
            return self._query(request)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise InputError(f"The request cannot be read: {error}") from None

    def answer(self, queries: Sequence[Query]) -> list[dict[str, Any]]:
        numbers = np.concatenate([query.numbers for query in queries])
        rows = Rows.of_windows(numbers, np.concatenate([query.pixels for query in queries]))
        mask = None
        if any(query.mask is not None for query in queries):
            every = np.ones((len(numbers), self._policy.spec.actions.size), bool)
            masks = [every[: len(q.numbers)] if q.mask is None else q.mask for q in queries]
            mask = np.concatenate(masks)
        state = {
            name: np.concatenate([query.state[name] for query in queries])
            for name in self._policy.first_state
        }
        offers = [query.offers for query in queries if query.offers is not None]
        given: dict[str, Any] = {
            "state": state,
            "candidates": Offers.joined(offers) if offers else None,
        }
        actions, later = self._policy.step(rows, mask, not self._sample, self._random, **given)
        columns: _Lists = {"action": each_row(actions)}
        if self._sample:
            chances = self._policy.log_propensity(rows, actions, mask, **given)
            columns["log_propensity"] = chances.tolist()
        if self._log:
            columns["decision_id"] = [uuid.uuid4().hex for _ in numbers]
        for name, first in self._policy.first_state.items():
            if name != PREVIOUS and first.isnan().any():  # there NaN stands for "not known"
                later[name] = _with_nulls(later[name])
        answers, start = [], 0
        for query in queries:
            own = slice(start, start := start + len(query.numbers))
            part = {name: values[own] for name, values in columns.items()}
            next_state = {name: values[own].tolist() for name, values in later.items()}
            answers.append(self._checked(query, part, next_state))
        return answers

    def _checked(self, query: Query, part: _Lists, state: _Lists) -> dict[str, Any]:
        try:
            json.dumps([part, state], allow_nan=False)
        except ValueError:
            return {"error": "The observation is too large: the policy's action is not finite."}
        if self._log:
            self._append(self._log, query, part)
        rows = 0 if query.is_single else slice(None)
        answer = {name: values[rows] for name, values in part.items()}
        if state:
            answer["state"] = {name: values[rows] for name, values in state.items()}
        return answer

    def _query(self, request: dict[str, Any]) -> Query:
        spec = self._policy.spec
        space = spec.observations
        if isinstance(obs := request["obs"], list) and len(obs) > max(
            MOST_ROWS, space.raw_size + space.pixels
        ):
            raise InputError(_ROWS)
        rows = observation_rows(space, obs)
        frames = rows.axes if space.history > 1 else (*rows.axes, 1)
        axes = frames[:-1]
        if len(axes) > 1 or not 0 < prod(axes) <= MOST_ROWS:
            raise InputError(_ROWS)
        numbers, pixels = (
            windows(each, frames, space.history).reshape(prod(axes), space.history, each.shape[1])
            for each in (rows.numbers, rows.pixels)
        )
        offers, listed = self._offers(request, axes)
        if offers is not None and len(offers) > len(numbers):  # with no context, the lists count
            numbers, pixels = (each.repeat(len(offers), axis=0) for each in (numbers, pixels))
            axes = (len(offers),)
        mask = request.get("mask")
        if mask is None and spec.has_masks:
            if (mask := mask_in(spec, request["obs"])) is None:
                raise InputError('The policy was trained with action masks, so it needs "mask".')
            mask = mask[..., -1, :] if space.history > 1 else mask
        if mask is not None:
            mask = self._policy.allowed(mask, axes).expand(prod(axes), -1).numpy()
        labels = {key: request[key] for key in _LABELS if key in request}
        episode, step = request.get("episode_id", ""), request.get("step", 0)
        if not isinstance(episode, str | int) or type(step) is not int:
            raise InputError('"episode_id" is text or an integer, and "step" an integer.')
        if labels and axes:
            raise InputError('"episode_id" and "step" go with a single observation.')
        if request.get("state") is None:
            if self._policy.initial_state:
                raise InputError(f"The policy carries a state from step to step, so it {_STATE}")
            if spec.chunk > 1:
                raise InputError(f"The policy plays {spec.chunk} actions at a time, so it {_STATE}")
            if names := uncarried(space, rows):
                raise InputError(
                    f"A value of {listing(names, 3)} is missing, and takes the last known one of "
                    f"its episode. So the request {_STATE}"
                )
        entries = self._policy.state_at(obs, request.get("state"), axes)
        state = {name: each.numpy() for name, each in entries.items()}
        limiter = self._policy.limiter
        names = limiter.lacking(state[PREVIOUS]) if PREVIOUS in state else []
        if names and request.get("state") is None:
            raise InputError(
                f"The policy has a max_change. Unless the observation has {listing(names)}, "
                f"the request {_STATE}"
            )
        limiter.check_mask(mask)
        inputs = rows.inputs[frames[-1] - 1 :: frames[-1]]
        return Query(numbers, pixels, mask, not axes, labels, state, inputs, offers, listed)

    def _offers(self, request: dict[str, Any], axes: tuple[int, ...]) -> tuple[Offers | None, Any]:
        spec, listed = self._policy.spec, request.get("candidates")
        if listed is None and not isinstance(spec.actions, CandidateSet):
            return None, ()
        if request.get("mask") is not None:
            raise InputError('A policy among candidates takes no "mask". List just those on offer.')
        reader, is_open = self._policy.offer_reader, spec.observations.is_empty and not axes
        listed = reader.listed(request["obs"], listed)
        offers = reader.read(listed, None if is_open else prod(axes), MOST_OFFERED)
        if len(offers) > MOST_ROWS:
            raise InputError(_ROWS)
        return offers, reader.lists_in(listed, len(offers))

    def _append(self, file: Path, query: Query, part: _Lists) -> None:
        """Written before the answer is sent, so that no decision is missing from the log."""
        space, now = self._policy.spec.observations, datetime.now(UTC).isoformat()
        lines = []
        for index in range(len(query.numbers)):
            row = {name: values[index] for name, values in part.items()}
            row |= {"served_at": now, "episode_id": row["decision_id"], "step": 0} | query.labels
            row["episode_id"] = str(row["episode_id"])
            _place(row, space, space.fields, query.numbers[index, -1])
            _place(row, space, space.images, query.pixels[index, -1])
            row |= query.inputs[index] if query.inputs else {}
            for name, (at, field) in self._policy.limiter.previous_fields.items():
                previous = query.state[PREVIOUS][index, at : at + field.size]
                row.setdefault(name, _with_nulls(previous).reshape(field.shape).tolist())
            _place_action(row, self._policy.spec, query.listed[index] if query.listed else None)
            if query.mask is not None:
                row[MASK_KEY] = query.mask[index].astype(int).tolist()
            lines.append(json.dumps(row) + "\n")
        with file.open("a", encoding="utf-8") as log:
            log.write("".join(lines))


def _place_action(row: dict[str, Any], spec: DataSpec, listed: Any) -> None:
    """A candidate's id goes under its own name, by which a reader finds it in the list."""
    if isinstance(space := spec.actions, CandidateSet):
        row[space.id_name or "action"] = row.pop("action")
        if listed is not None:
            row[space.column or "candidates"] = listed
    elif spec.names_actions:
        fields, action = spec.action_fields, row.pop("action")
        row |= action if paths_of(fields)[0] != fields[0].keys else {fields[0].column: action}


def _with_nulls(values: np.ndarray) -> np.ndarray:
    """JSON has no NaN."""
    cells = values.astype(object)
    cells[np.isnan(values)] = None
    return cells


def _place(
    row: dict[str, Any], space: ObservationSpace, fields: tuple[Field, ...], values: np.ndarray
) -> None:
    """As the training log had them, so that the same data options read both."""
    raw = dict(space.derivation.inputs if space.derivation else ())
    for field, offset in zip(fields, field_offsets(fields), strict=True):
        numbers, column = values[offset : offset + field.size].reshape(field.shape), field.column
        if column.startswith("-"):
            numbers, column = np.asarray(int(field.boolean) - numbers), column[1:]
        cell = (_with_nulls(numbers) if space.filling else numbers).tolist()
        if field.categories is not None:
            cell = field.categories[int(cell)] if cell >= 0 else "(unknown)"
        elif field.boolean and column != field.column and cell is not None:
            cell = bool(cell)
        if column in raw and space.is_derived(field):
            column = f"derived {column}"  # the name itself means the raw column
        *outer, last = column, *field.keys
        holder = row
        for key in outer:
            holder = holder.setdefault(key, {})
        holder[last] = cell
