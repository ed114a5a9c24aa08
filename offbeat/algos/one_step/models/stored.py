"""Modules whose sizes depend on the data."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn


class Stored(nn.Module):
    """It starts blank, and takes as buffers whatever tensors it is given or loaded with."""

    def holding(self, **tensors: Tensor) -> Self:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        return self

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        self.holding(**{name: torch.empty_like(own[name]) for name in own if "." not in name})
        for name in sorted({name.partition(".")[0] for name in own if "." in name}):
            if name not in self._modules:
                self.add_module(name, self.blank_part(name))
        super()._load_from_state_dict(state, prefix, *rest)

    def blank_part(self, name: str) -> nn.Module:
        raise KeyError(name)
