"""A written policy among candidates. One that reads their features scores each of them."""

import numpy as np

from offbeat.core.offers import Offers, joined_keys, keys_of
from offbeat.core.spaces import CandidateSet, ObservationSpace
from offbeat.errors import InputError, listing
from offbeat.policy.observations import category_text
from offbeat.policy.written.actions import shown
from offbeat.policy.written.columns import column_name, columns_of, feature_names, pair_columns
from offbeat.policy.written.kinds import Rule, WrittenPolicy

_PAIRS_AT_ONCE = 1 << 18


class Picker:
    """Gives a position in each row's list, or -1 for an id that is not on offer."""

    def __init__(self, policy: WrittenPolicy, seen: ObservationSpace, space: CandidateSet) -> None:
        self._policy, self._seen, self._space = policy, seen, space
        self._observed = list(map(column_name, seen.fields + seen.images))
        features = feature_names(space, self._observed)
        self._names = set(policy.reads([*self._observed, *features]))
        self._scores = not self._names.isdisjoint(features)
        if isinstance(policy, Rule):  # so that a wrong name or type is reported at once
            none = Offers.blank(space.features.size).take(slice(0))
            self._given(np.zeros((0, seen.size)), np.zeros((0, seen.pixels)), none)
            fields = {column_name(field): field for field in seen.fields} | features
            policy.check_words({name: f.categories for name, f in fields.items() if f.categories})
        if not (self._scores or space.id_name):
            raise InputError(
                f"{policy.name}: the candidates have no ids, and their order means nothing. Write "
                f"a rule that scores them by their features: {listing(features)}."
            )

    def __call__(
        self, numbers: np.ndarray, pixels: np.ndarray | None, offers: Offers
    ) -> np.ndarray:
        found = []
        for rows in offers.parts(_PAIRS_AT_ONCE):
            part = offers.take(rows)
            given = self._given(numbers[rows], None if pixels is None else pixels[rows], part)
            found.append(self._best(given, part) if self._scores else _places(given[:, 0], part))
        return np.concatenate(found)

    def _given(self, numbers: np.ndarray, pixels: np.ndarray | None, offers: Offers) -> np.ndarray:
        columns = columns_of(self._seen, numbers, pixels, self._names)
        if not self._scores:
            return self._policy.act(columns, len(numbers))
        pairs = pair_columns(self._space, columns, offers, self._observed)
        wanted = {name: values for name, values in pairs.items() if name in self._names}
        return self._policy.act(wanted, len(offers.values))

    def _best(self, given: np.ndarray, offers: Offers) -> np.ndarray:
        if given.shape[1] != 1 or isinstance(given[0, 0], str):
            raise InputError(
                f"{self._policy.name}: it gives {listing(map(shown, given[0]))}. Since it reads "
                "the candidates' features, it has to give each a number, of which the highest wins."
            )
        return offers.best(given[:, 0].astype(np.float64))


def _places(ids: np.ndarray, offers: Offers) -> np.ndarray:
    keys = joined_keys(keys_of(map(category_text, ids.tolist())))
    is_it = joined_keys(offers.values) == keys[offers.rows]
    return np.where(np.logical_or.reduceat(is_it, offers.firsts), offers.best(1.0 * is_it), -1)
