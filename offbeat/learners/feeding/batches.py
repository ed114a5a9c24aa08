"""Batches and windows, as the tensors that losses expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.algos.base import Algorithm
from offbeat.algos.sampling import Window
from offbeat.core.columns import EPISODE_NUMBER, STEP_NUMBER, Column
from offbeat.core.frames import FRAMES, PIXEL_COLUMNS
from offbeat.core.spaces import choices_of, parts_of
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError, listing

_BYTE_COLUMNS = {
    part: dtype
    for name in ("obs", "next_obs", "final_obs")
    for part, dtype in zip(parts_of(name)[1:3], (torch.uint8, torch.bool), strict=True)
}
_MOST_PINNED_BYTES = 16 << 20
_NUMBERS = dict.fromkeys((EPISODE_NUMBER, STEP_NUMBER), Column(dtype="int64"))


@dataclass(frozen=True)
class ToTensors:
    algorithm: Algorithm
    spec: DataSpec
    device: torch.device

    @cached_property
    def _declared(self) -> Mapping[str, Column]:
        return self.algorithm.extra_columns(self.spec)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        names = (*self.algorithm.columns(), *self._declared)
        if not isinstance(batch, Mapping):
            raise InputError(
                f"A batch maps column names to arrays; it is no {type(batch).__name__}."
            )
        if missing := [name for name in names if name not in batch]:
            raise InputError(
                f"The batches lack {listing(missing)}, which {self.algorithm.name} reads. "
                "OfflinePreLearner.for_algorithm(algorithm, spec) makes every column it needs."
            )
        optional = ("weight", *(_NUMBERS if self.algorithm.has_sampler else ()))
        wanted = [part for name in (*names, *optional) for part in parts_of(name) if part in batch]
        positions = PIXEL_COLUMNS if FRAMES in batch else ()
        tensors = {
            name: self.move(
                _tensor(batch[name]) if name in positions else self._shaped(name, batch[name])
            )
            for name in wanted
        }
        if len(lengths := {len(values) for values in tensors.values()}) > 1 or 0 in lengths:
            raise InputError(f"A batch's columns need one length above 0, not {listing(lengths)}.")
        return tensors | ({FRAMES: self.move(_tensor(batch[FRAMES]))} if positions else {})

    def move(self, values: Tensor) -> Tensor:
        # Torch would keep a pinned copy of a whole window for good. The driver moves one in pieces.
        if self.device.type == "cuda" and values.is_cpu and values.nbytes <= _MOST_PINNED_BYTES:
            return values.pin_memory().to(self.device, non_blocking=True)
        return values.to(self.device)

    def _shaped(self, name: str, values: Any) -> Tensor:
        column = self._declared.get(name) or _NUMBERS.get(name)
        if column and not (isinstance(values, Tensor) and values.is_cuda):
            values = column.fitted(name, np.asarray(values))
        values = _tensor(values)
        if column:
            column.check_shape(name, values)
            return values.to(getattr(torch, column.dtype))
        is_action = name in ("action", "next_action")
        if is_action and choices_of(self.spec.actions):
            return values.long().flatten(1).squeeze(1) if values.ndim > 1 else values.long()
        if name in _BYTE_COLUMNS:
            return values.to(_BYTE_COLUMNS[name]).flatten(1)
        if name.endswith("candidates"):
            return values.float()
        # A stray axis of length 1 would broadcast a loss into a wrong but finite number.
        if is_action or name.endswith("obs"):
            return values.float().flatten(1) if values.ndim > 1 else values.float().unsqueeze(1)
        return values.float().squeeze(1) if values.ndim == 2 else values.float()


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def seeded(device: torch.device, seed: Sequence[int]) -> torch.Generator:
    return torch.Generator(device).manual_seed(
        int(np.random.SeedSequence(seed).generate_state(1)[0])
    )


def sampled(
    algorithm: Algorithm, window: Window, index: Tensor, seed: Sequence[int]
) -> dict[str, Tensor]:
    """The batch that the algorithm makes of the rows at `index`."""
    batch = dict(algorithm.sample(window, index, seeded(index.device, seed)))
    if "weight" in window.columns:
        batch.setdefault("weight", window["weight"][index])
    if odd := [name for name in {"obs": 0} | batch if len(batch.get(name, ())) != len(index)]:
        raise InputError(
            f"In the algorithm {algorithm.name}, sample has to give {listing(odd)} "
            f"a row for each of the {len(index)} indices."
        )
    return batch
