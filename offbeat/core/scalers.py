"""Conversions between the log's units and the networks'."""

from dataclasses import dataclass

import numpy as np

from offbeat.core.preprocessing import Fences, fenced
from offbeat.core.spaces import Continuous
from offbeat.core.spec import DataSpec, Moments, floats

FLOAT32_NOISE = 1e-7  # a spread this small a share of the mean is rounding, not signal


@dataclass(frozen=True)
class Affine:
    """`(x - shift) / scale`, column by column, with `x` first clipped to any fences."""

    shift: tuple[float, ...]
    scale: tuple[float, ...]
    fences: Fences = ()

    def apply(self, values: np.ndarray) -> np.ndarray:
        dtype = np.result_type(values.dtype, np.float32)
        scaled = fenced(values.astype(dtype, copy=False), self.fences) - np.array(self.shift, dtype)
        scaled /= np.array(self.scale, dtype)
        return scaled

    def invert(self, values: np.ndarray) -> np.ndarray:
        return values * np.array(self.scale) + np.array(self.shift)


@dataclass(frozen=True)
class Scalers:
    """The conversions a pre-learner applied, which its policy has to apply too."""

    obs: Affine | None = None
    action: Affine | None = None
    reward: Affine | None = None


def standardise_observations(spec: DataSpec) -> Affine:
    """To mean 0 and deviation 1. A constant column is only shifted, a category left alone."""
    moments = _gathered(spec.statistics.obs)
    shift, scale = np.array(moments.mean), moments.std
    scale[scale <= np.maximum(FLOAT32_NOISE * np.abs(shift), np.finfo(np.float32).tiny)] = 1
    codes = list(spec.observations.vocabularies)
    shift[codes], scale[codes] = 0, 1
    fences = tuple(fence for fence in spec.statistics.fences if fence[0] not in codes)
    return Affine(floats(shift), floats(scale), fences)


def unit_rewards(spec: DataSpec) -> Affine:
    """To a root mean square of 1. No shift: that would change what ending an episode is worth."""
    moments = _gathered(spec.statistics.reward)
    return Affine((0.0,), (float(np.hypot(moments.mean[0], moments.std[0])) or 1.0,))


def unit_actions(space: Continuous) -> Affine:
    """From the space's bounds to [-1, 1]. An action that never varies maps to 0."""
    low, high = np.array(space.low), np.array(space.high)
    return Affine(floats((low + high) / 2), floats(np.where(high > low, (high - low) / 2, 1)))


def _gathered(moments: Moments) -> Moments:
    if not moments.count:
        raise ValueError("Scaling needs a spec with statistics, such as `OfflineData(...).spec`.")
    return moments
