"""Means and tests for rows that are independent only between units."""

import numpy as np
from scipy.special import stdtr

CLEAR = 3.5  # standard errors: chance gets this far once in some 4,000 tries


def numbered(units: np.ndarray) -> np.ndarray:
    return np.unique(units, return_inverse=True)[1]


def mean_and_variance(values: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """The mean, and the variance of that mean."""
    sums = np.bincount(numbered(units), values - values.mean())
    if len(sums) < 2:
        return float(values.mean()), np.inf
    return float(values.mean()), float(sums @ sums / (1 - 1 / len(sums)) / len(values) ** 2)


def standard_errors_above_0(values: np.ndarray, units: np.ndarray) -> float:
    mean, variance = mean_and_variance(values, units)
    return mean / max(variance**0.5, 1e-12)


def imbalances(
    values: np.ndarray, features: np.ndarray, units: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, the mean of its product with `values`, and its p-value if that is 0.

    The p-values allow for the number of features. `variances` are what each value's should be:
    the spread that was seen is too small whenever a rare large value has not turned up.
    """
    unit, rows = numbered(units), len(values)
    means, spreads = np.zeros((2, features.shape[1]))
    for index, feature in enumerate(features.T):
        products = values * feature
        means[index] = products.mean()
        sums = np.bincount(unit, products - means[index])
        spreads[index] = max(sums @ sums, variances @ np.square(feature), 1e-12) ** 0.5 / rows
    return means, 2 * len(means) * stdtr(max(unit.max(), 1), -np.abs(means) / spreads)


def shared_within(values: np.ndarray, units: np.ndarray) -> float:
    """The covariance of two values of one unit, or 0 unless that is clearly positive."""
    unit, centred = numbered(units), values - values.mean()
    sizes, sums, squares, fourths = (np.bincount(unit, centred**power) for power in (0, 1, 2, 4))
    products, by_chance = np.sum(sums**2 - squares), np.sqrt(2 * np.sum(squares**2 - fourths))
    is_clear = sizes.max() > 1 and products > max(CLEAR * by_chance, 1e-9 * squares.sum())
    return float(products / (sizes @ (sizes - 1))) if is_clear else 0.0
