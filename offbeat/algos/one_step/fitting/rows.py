"""Logged decisions in memory, their folds, and a sample that every window adds to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.fitted import Source
from offbeat.algos.nets.observation import observation
from offbeat.algos.one_step.models.inputs import Choices, Layout
from offbeat.errors import InputError

Window = Mapping[str, np.ndarray]

_MOST_ROWS = 200_000
_LEAST_BYTES, _MOST_BYTES = 8 << 20, 96 << 20  # of the sample
_FEWEST_CONTEXTS, _MOST_COPIES = 50, 16
_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Rows:
    choices: Choices
    action: Tensor
    reward: Tensor  # in the log's units
    weight: Tensor
    propensity: Tensor  # NaN where the log has none
    fold: Tensor
    target: Tensor  # what the model at hand is fitted to

    def __len__(self) -> int:
        return len(self.action)

    def take(self, rows: Tensor | slice) -> "Rows":
        columns = {each.name: getattr(self, each.name)[rows] for each in fields(self)[1:]}
        return Rows(self.choices.take(rows), **columns)

    def within(self, places: int) -> "Rows":
        """The first rows, with at most so many places in all."""
        return self.take(slice(max(places // self.choices.mask.shape[1], 1)))

    def thinned(self, width: int) -> Self:
        """The candidate that was taken, and others at random, up to `width` a row.

        A softmax over those is fitted without bias (McFadden 1978).
        """
        context, items, mask = self.choices
        if items is None or mask.shape[1] <= width:
            return self
        kept = self.action.unsqueeze(1)
        if width > 1:
            luck = torch.rand(mask.shape, generator=torch.Generator().manual_seed(0)) + mask
            kept = luck.scatter(1, kept, 3.0).topk(width).indices
        items = items.gather(1, kept.unsqueeze(2).expand(-1, -1, items.shape[2]))
        choices = Choices(context, items, mask.gather(1, kept))
        return replace(self, choices=choices, action=torch.zeros_like(self.action))

    def at_action(self) -> Self:
        """With a single place a row. One of a fixed set of actions becomes an item: its code."""
        if self.choices.items is not None:
            return self.thinned(1)
        codes, every = self.action.float().view(-1, 1, 1), torch.ones(len(self), 1).bool()
        choices = Choices(self.choices.context, codes, every)
        return replace(self, choices=choices, action=torch.zeros_like(self.action))

    def mean(self, values: Tensor) -> Tensor:
        """Over the last axis, by the rows' weights."""
        return (values.double() * self.weight).sum(-1) / self.weight.sum(dtype=torch.float64)

    def error(self, values: Tensor) -> Tensor:
        """The standard error of that mean."""
        deviations = (values - self.mean(values)) * self.weight
        return deviations.square().sum().sqrt() / self.weight.sum()


class Log:
    """`sample` is in random order. It is the whole log, or else drawn from all of it."""

    def __init__(self, source: Source, folds: int) -> None:
        self.source, self.folds, self.layout = source, folds, Layout(source.spec)
        columns, self.is_whole = _sample(source)
        # A context that comes a few times is one case logged again, and must not be scored by its
        # own copies. One that comes often is a segment, which every fold has to learn.
        contexts = len(np.unique(_hashed(columns["obs"])))
        self._by_context = contexts >= max(_FEWEST_CONTEXTS, len(columns["obs"]) / _MOST_COPIES)
        self._mean_weight = float(columns["weight"].mean()) if "weight" in columns else 1.0
        self.sample = self._rows(columns)

    def pieces(self) -> Iterator[Rows]:
        """Every row once more, with just the candidate that it took, in pieces of bounded size."""
        random = np.random.default_rng([self.source.seed, 1])
        for window in _numbered(self.source):
            allowed = self.source.room * _row_bytes(window)
            if "candidates" in window:
                window = _with_taken_only(window)
            size = _room(window, allowed, self.source)
            order = random.permutation(_counted(window))
            for part in np.array_split(order, -(-len(order) // size)) if len(order) else ():
                yield self._rows({name: window[name][part] for name in window})
            del window  # before the next is loaded

    def _rows(self, columns: Window) -> Rows:
        count, scaler = len(columns["obs"]), self.source.scalers.reward
        given = {name: torch.as_tensor(each) for name, each in columns.items()}
        obs = observation(given["obs"].float(), None, given.get("mask"), given.get("candidates"))
        reward = torch.tensor(scaler.invert(columns["reward"]) if scaler else columns["reward"])
        return Rows(
            self.layout(obs),
            given["action"].long().flatten(),
            reward.float(),
            given.get("weight", torch.ones(count)).float() / self._mean_weight,
            given.get("log_propensity", torch.full((count,), torch.nan)).float().exp(),
            torch.tensor(self._folds_of(columns)),
            reward.float(),
        )

    def _folds_of(self, columns: Window) -> np.ndarray:
        """By a hash, so that a row is in the same fold whenever it is read."""
        units = _hashed(columns["obs"]) if self._by_context else columns["row"].astype(np.uint64)
        return (_stirred(units + np.uint64(self.source.seed)) % np.uint64(self.folds)).astype(int)


def _numbered(source: Source) -> Iterator[Window]:
    first = 0
    for window in source.windows():
        first += (count := len(window["obs"]))
        yield {**window, "row": np.arange(first - count, first)}
        del window


def _counted(window: Window) -> np.ndarray:
    """The rows that have any weight."""
    return np.flatnonzero(window.get("weight", np.ones(len(window["obs"]))) > 0)


def _row_bytes(window: Window) -> int:
    return sum(each[:1].nbytes for each in window.values())


def _room(window: Window, allowed: int, source: Source) -> int:
    """How many rows like these may be held, each with a score for every place."""
    places = window["mask"].shape[1] if "mask" in window else source.spec.actions.size
    allowed = min(max(allowed, _LEAST_BYTES), _MOST_BYTES)
    return max(min(allowed // (_row_bytes(window) + 4 * places), _MOST_ROWS), 1)


def _with_taken_only(window: Window) -> Window:
    taken = np.arange(len(window["obs"]))[:, None], window["action"].reshape(-1, 1)
    own = {name: window[name][taken] for name in ("candidates", "mask")}
    return {**window, **own, "action": np.zeros_like(window["action"])}


def _sample(source: Source) -> tuple[dict[str, np.ndarray], bool]:
    random, parts, share = np.random.default_rng([source.seed, 0]), [], 1.0
    for window in _numbered(source):
        room = _room(window, source.room * _row_bytes(window), source)
        share, counted = min(1.0, room / source.rows), _counted(window)
        kept = random.permutation(counted)[: int(np.ceil(share * len(counted)))]
        parts.append({name: each[kept] for name, each in window.items()})
        del window  # before the next is loaded
    if not (count := sum(len(part["obs"]) for part in parts)):
        raise InputError("No row is left to learn from.")
    order = random.permutation(count)
    names = list(parts[0])
    return {n: np.concatenate([part.pop(n) for part in parts])[order] for n in names}, share == 1


def _hashed(values: np.ndarray) -> np.ndarray:
    found = np.zeros(len(values), np.uint64)
    for column in values.astype(np.float32, copy=False).view(np.uint32).T:
        found = _stirred(found + column)
    return found


def _stirred(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        values = (values + np.uint64(1)) * _MIX
        values ^= values >> np.uint64(29)
    return values
