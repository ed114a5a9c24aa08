"""A request's body, checked against what a policy takes."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import CandidateSet
from offbeat.deployment.shortcut import QuickReader
from offbeat.errors import InputError, listing, printable, suggestion
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.observations import mask_in, observation_rows, uncarried, windows
from offbeat.policy.policy import Policy

MOST_ROWS, MOST_OFFERED = 10_000, 1_000_000  # in one request; the latter counts candidates
_LABELS = ("episode_id", "step")
_KEYS = ("obs", "mask", "state", "candidates", *_LABELS)
_ROWS = f"A request holds one observation, or a list of 1 to {MOST_ROWS:,}."
_STATE = (
    'needs "state": {} at an episode\'s first step, and after that the state of the last answer.'
)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_PLAIN_KEYS, _NO_PIXELS = {"obs", *_LABELS}, np.zeros((1, 1, 0), np.uint8)
LONGEST_TEXT, _MOST_CHARACTERS = 100_000, 50_000_000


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
    unknown: dict[int, dict[int, str]] = field(default_factory=dict)  # words, by row and position
    is_plain: bool = False  # one observation of usual size, and nothing else


class Parser:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._quick = policy, QuickReader.of(policy)

    def parse(self, body: bytes | str) -> Query:
        body = body.encode(errors="surrogatepass") if isinstance(body, str) else body
        _refuse_long_texts(body)
        try:
            request = json.loads(body)
            if _SURROGATE.search(body):  # half of a character could be logged, but never read back
                json.dumps(request, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not JSON: {error}") from None
        if isinstance(request, dict) and self._policy.spec.observations.is_empty:
            request.setdefault("obs", None)
        if not isinstance(request, dict) or "obs" not in request:
            raise InputError('The body must be a JSON object with the key "obs".')
        if unknown := sorted(request.keys() - _KEYS):
            hint = suggestion(unknown[0], _KEYS)
            raise InputError(f"There is no key {unknown[0][:80]!r}. {hint}")
        try:
            return self._query(request)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError, OverflowError, RecursionError) as error:
            raise InputError(f"The request cannot be read: {printable(str(error), 200)}") from None

    def _query(self, request: dict[str, Any]) -> Query:
        quick = self._quick if request.keys() <= _PLAIN_KEYS else None
        if quick and (plain := quick.numbers(request["obs"])) is not None:
            return Query(plain, _NO_PIXELS, None, True, _labels(request), {}, is_plain=True)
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
        if (labels := _labels(request)) and axes:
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
        unknown: dict[int, dict[int, str]] = {}
        for row, position, word in rows.unknown:
            if row % frames[-1] == frames[-1] - 1:
                unknown.setdefault(row // frames[-1], {})[position] = word
        given = labels, state, inputs, offers, listed, unknown
        return Query(numbers, pixels, mask, not axes, *given)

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


def _labels(request: dict[str, Any]) -> dict[str, Any]:
    episode, step = request.get("episode_id", ""), request.get("step", 0)
    if type(episode) not in (str, int) or type(step) is not int:
        raise InputError('"episode_id" is text or an integer, and "step" an integer.')
    return {key: request[key] for key in _LABELS if key in request}


def _refuse_long_texts(body: bytes) -> None:
    """NumPy gives every value of an array the room of its longest text."""
    if len(body) ** 2 < _MOST_CHARACTERS:
        return
    plain = body.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    longest = max(map(len, plain.split(b'"')[1::2]), default=0)
    most = min(LONGEST_TEXT, _MOST_CHARACTERS // (body.count(b",") + 1))
    if longest > max(most, 100):
        raise InputError(
            f"The request holds a text of {longest:,} characters. "
            f"With this many values, the limit is {max(most, 100):,}."
        )
