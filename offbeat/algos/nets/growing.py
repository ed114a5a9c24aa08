"""Moving weights into networks that have more categories or more actions.

A new category's inputs start at 0, so it acts as an unknown one did. A new action's outputs start
at the mean of its rivals', so it is never the best of them.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from offbeat.algos.nets.candidates import CandidateFeatures, Scorer
from offbeat.algos.nets.counting import StateTable
from offbeat.algos.nets.encoders import Features, Waves
from offbeat.algos.nets.layers import Dense
from offbeat.algos.nets.networks import Critics
from offbeat.core.spaces import Field, Mixed, labelled_choices
from offbeat.core.spec import DataSpec

Names = Sequence[Hashable]  # of the places along an axis
Weights = Mapping[str, np.ndarray]


class Growth:
    """Layers take the observation's features first and a one-hot action last, in every network."""

    def __init__(self, algorithm: Any, before: DataSpec, after: DataSpec) -> None:
        known = set(_words(before))
        self.added = [f"{name}={word}" for name, word in _words(after) if (name, word) not in known]
        self._specs = before.for_networks, after.for_networks
        if self.added:
            with torch.random.fork_rng(devices=[]):
                self._networks = [algorithm.networks(spec) for spec in self._specs]

    def grown(self, network: str, key: str, earlier: Weights, fresh: np.ndarray) -> Any:
        """One tensor of a network's state. If it cannot be placed, it comes back as it was."""
        (path, _, name), old = key.rpartition("."), earlier.get(key)
        root = self._networks[1][network]
        owner, parents = root.get_submodule(path), _parents(root, path)
        if isinstance(owner, StateTable):  # which is counted afresh
            return fresh
        if isinstance(owner, nn.ParameterList) and isinstance(parents[-1][1], CandidateFeatures):
            was, now = (each[network].get_submodule(parents[-1][0]) for each in self._networks)
            at, table = now.many[int(name)], np.zeros_like(fresh)
            if at in was.few:  # an embedding that gives the one-hot columns
                old = np.eye(was.few[at], fresh.shape[1])
            elif (old := earlier.get(f"{path}.{was.many.index(at)}")) is None:
                return None
            table[: len(old)] = old
            return table
        if old is None or not isinstance(owner, Dense | nn.Linear):
            return old
        scorers = [at for at, each in parents if isinstance(each, Scorer)]
        if scorers and path == f"{scorers[0]}.candidate.0".lstrip(".") and name == "weight":
            features = [each[network].get_submodule(scorers[0]).features for each in self._networks]
            return _moved(old, -2, list(map(_candidate_inputs, features)))
        inputs, outputs = (-2, -1) if isinstance(owner, Dense) or name == "bias" else (-1, -2)
        before, after = map(_labels, self._specs)
        if old.shape[outputs] != fresh.shape[outputs] and old.shape[outputs] == len(before):
            old = _moved(old, outputs, (before, after), from_rivals=True)
        if name == "weight" and old.shape[inputs] != fresh.shape[inputs]:
            for names in self._inputs(root, old.shape[inputs]):
                if len(names[1]) == fresh.shape[inputs]:
                    return _moved(old, inputs, names)
        return old

    def _inputs(self, network: nn.Module, size: int) -> Iterator[list[Names]]:
        """The ways in which a layer's inputs may be laid out, before and after."""
        has_waves = any(isinstance(each, Waves) for each in network.modules())
        features = [(Waves if has_waves else Features)(s.observations).names for s in self._specs]
        space, actions = self._specs[0].actions, list(map(_labels, self._specs))
        last = (
            len(space.amounts) if isinstance(space, Mixed) and isinstance(network, Critics) else 0
        )
        for own, labels in ((features, [[], []]), (features, actions), ([[], []], actions)):
            if (others := size - len(own[0]) - len(labels[0]) - last) >= 0:
                between, after = range(others), range(others, others + last)
                yield [[*own[at], *between, *labels[at], *after] for at in (0, 1)]


def _moved(
    values: np.ndarray, axis: int, names: Sequence[Names], from_rivals: bool = False
) -> np.ndarray:
    before, after = names
    if values.shape[axis] != len(before):
        return values
    values, places = np.moveaxis(values, axis, 0), {name: at for at, name in enumerate(before)}
    moved = np.zeros((len(after), *values.shape[1:]), values.dtype)
    for at, name in enumerate(after):
        if name in places:
            moved[at] = values[places[name]]
        elif from_rivals:
            moved[at] = values[[each[1] == name[1] for each in before]].mean(0)  # type: ignore[index]
    return np.ascontiguousarray(np.moveaxis(moved, 0, axis))


def _parents(root: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    steps = path.split(".")
    paths = (".".join(steps[:depth]) for depth in range(len(steps)))
    return [(each, root.get_submodule(each)) for each in paths]


def _labels(spec: DataSpec) -> Names:
    return [
        ("action", at, label)
        for at, each in enumerate(labelled_choices(spec.actions))
        for label in each.labels
    ]


def _words(spec: DataSpec) -> Iterator[tuple[str, object]]:
    fields: tuple[Field, ...] = (*spec.observations.fields, *getattr(spec.actions, "fields", ()))
    yield from ((field.name, word) for field in fields for word in field.categories or ())
    for at, choice in enumerate(choices := labelled_choices(spec.actions)):
        name = f"action[{at}]" if choices[1:] else "action"
        yield from ((name, label) for label in choice.labels)


def _candidate_inputs(features: CandidateFeatures) -> Names:
    """Old words keep their codes. One-hot columns become an embedding's numbers when they must."""
    widths = features.few | {at: features.tables[n].shape[1] for n, at in enumerate(features.many)}
    numbers = range(features.size - sum(widths.values()))
    return [*numbers, *((at, code) for at, width in widths.items() for code in range(width))]
