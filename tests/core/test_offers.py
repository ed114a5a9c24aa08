import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from offbeat.core.offers import Offers, keys_of, training_width

COUNTS = st.lists(st.integers(1, 12), min_size=1, max_size=20).map(np.array)


def numbered(counts):
    """Each candidate's one feature is its place among all."""
    return Offers(
        np.pad(np.arange(counts.sum(), dtype=np.float32)[:, None], ((0, 0), (0, 2))), counts
    )


def lists(offers):
    return [cell[:, 0].tolist() for cell in offers.cells()]


@given(COUNTS, st.integers(1, 40))
def test_parts_cover_the_rows_within_their_size_and_padding_keeps_every_list(counts, places):
    offers, found = numbered(counts), []
    for rows in offers.parts(places):
        features, filled = offers.take(rows).padded()
        assert filled.size <= places or len(filled) == 1
        found += [row[own, 0].tolist() for row, own in zip(features, filled, strict=True)]
    assert found == lists(offers)


@given(COUNTS, st.integers(1, 6), st.integers(0, 99))
def test_thinning_keeps_the_chosen_candidate_and_only_a_rows_own(counts, width, seed):
    offers, kept = numbered(counts), np.random.default_rng(seed).integers(counts)
    thin, places = offers.thinned(width, kept)
    for whole, part, was, now in zip(lists(offers), lists(thin), kept, places, strict=True):
        assert len(set(part)) == min(len(whole), width)
        assert set(part) <= set(whole)
        assert part[now] == whole[was]


def test_a_thinned_list_does_not_tell_which_was_chosen():
    _, places = numbered(np.full(6000, 9)).thinned(3, np.zeros(6000, int))
    assert np.abs(np.bincount(places) - 2000).max() < 150


def test_a_few_long_lists_do_not_set_the_width():
    assert training_width({3: 10, 8: 990}) == 8
    assert training_width({20: 995, 1000: 5}) == 40
    assert training_width({20: 900, 1000: 100}) == 1000


def test_the_key_of_an_id_never_changes():
    """Prepared stores hold them."""
    assert keys_of(["sku1"]).tolist() == [[2165336, 4789559]]
