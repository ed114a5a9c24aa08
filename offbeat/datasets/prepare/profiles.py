"""The distributions that the manifest keeps of a log."""

from collections.abc import Sequence

import numpy as np

from offbeat.core.spaces import Discrete
from offbeat.core.spec import Moments, floats
from offbeat.datasets.prepare.sharding import Summary
from offbeat.datasets.storage.manifest import Histogram, Profile

_BINS = 10


def profile(summary: Summary, choices: Sequence[Discrete]) -> Profile:
    tally = summary.tally
    lengths, counts = np.array(sorted(tally.lengths.items())).T
    mean = np.average(lengths, weights=counts)
    variance = np.average((lengths - mean) ** 2, weights=counts)
    actions = np.concatenate(summary.action_samples or [np.zeros((0, 0))]).T
    return Profile(
        returns=tally.returns,
        lengths=Moments(int(counts.sum()), *map(floats, (mean, variance, lengths[0], lengths[-1]))),
        return_histogram=_histogram(summary.return_sample),
        length_histogram=_histogram(lengths, counts),
        action_counts=tuple(
            tally.action_counts[part, code]
            for part, choice in enumerate(choices)
            for code in range(choice.size)
        ),
        action_histograms=tuple(map(_histogram, actions)),
    )


def _histogram(values: np.ndarray, weights: np.ndarray | None = None) -> Histogram:
    low, high = float(values.min()), float(values.max())
    if np.isclose(low, high, rtol=1e-9, atol=0):
        return Histogram((low, high), (1.0,))
    bins = _BINS if values.dtype.kind == "f" else min(_BINS, int(high - low) + 1)
    counts, edges = np.histogram(values.astype(np.float64), bins, weights=weights)
    return Histogram(floats(edges), floats(counts / counts.sum()))
