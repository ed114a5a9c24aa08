import numpy as np
import pytest

from offbeat.core.offers import Offers
from offbeat.evaluation.favour import fitted_favour


def favour_of(true, rows):
    """Fitted to choices among four, where the features say that all are alike."""
    random = np.random.default_rng(0)
    lists = random.random((rows, len(true))).argsort(axis=1)[:, :4]
    action = (true[lists] + random.gumbel(size=lists.shape)).argmax(axis=1)
    offers = Offers(np.zeros((lists.size, 2), np.float32), np.full(rows, 4))
    return fitted_favour(
        offers, lists.ravel(), np.full(lists.size, 0.25), action, np.arange(rows) % 3
    )


def test_the_favour_of_common_items_is_found():
    true = np.linspace(-1.5, 1.5, 8)
    found = favour_of(true, 9000).mean(axis=0)
    assert found - found.mean() == pytest.approx(true, abs=0.12)


def test_the_noise_of_a_long_tail_is_not_taken_for_favour():
    assert favour_of(np.zeros(1500), 3000).std() < 0.05
