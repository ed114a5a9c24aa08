"""The readable terms that a candidate's score may be a sum of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations, product

import numpy as np

from offbeat.core.sql.spelling import literal
from offbeat.evaluation.explaining.conditions import spoken
from offbeat.evaluation.explaining.features import Feature
from offbeat.evaluation.explaining.rounding import roundest

_COMBINED = 6  # numbers of the candidate, and of the context


@dataclass(frozen=True, eq=False)
class Term:
    """A number, or a test that counts as 1 where it holds."""

    text: str
    sql: str
    values: Callable[[], np.ndarray]  # made on demand, since there are many
    is_test: bool = False
    is_plain: bool = False  # one feature of the candidate, as it is


def terms_of(
    own: Sequence[Feature], context: Sequence[Feature], is_chosen: np.ndarray
) -> Iterator[Term]:
    """All features have a value for every pair. Numbers that matter more come first."""
    numbers, others = ([f for f in side if f.words is None] for side in (own, context))
    yield from map(_number, numbers)
    for feature in own:
        if feature.has_gaps:
            yield _test(f"{feature.name} is missing", f"{feature.sql} IS NULL", _gaps(feature))
        if feature.words is not None:
            yield from _words(feature, is_chosen)
            for other in context:
                yield from _same_word(feature, other)
    numbers, others = numbers[:_COMBINED], others[:_COMBINED]
    for feature in numbers:
        yield from _steps(feature)
        yield _joined(feature, feature, "{} * {}", np.multiply)
    for one, other in (*combinations(numbers, 2), *product(numbers, others)):
        yield _joined(one, other, "{} * {}", np.multiply)
    for one, other in permutations(numbers, 2):
        if np.all(other.values > 0):
            yield _joined(one, other, "{} / {}", np.divide, "coalesce({} / nullif({}, 0), 0)")
    for one, other in product(numbers, others):
        yield _joined(one, other, "abs({} - {})", lambda a, b: np.abs(a - b))
        yield _above(one, other)


def _filled(feature: Feature) -> tuple[str, np.ndarray]:
    if not feature.has_gaps:
        return feature.sql, feature.values
    known = feature.values[~np.isnan(feature.values)]
    low, middle, high = np.quantile(known if len(known) else [0], [0.45, 0.5, 0.55]).tolist()
    usual = roundest(middle, low, high)
    return f"coalesce({feature.sql}, {literal(usual)})", np.nan_to_num(feature.values, nan=usual)


def _number(feature: Feature) -> Term:
    sql, values = _filled(feature)
    return Term(feature.name, sql, lambda: values, is_plain=True)


def _joined(
    one: Feature, other: Feature, form: str, join: Callable[..., np.ndarray], sql: str = ""
) -> Term:
    (first, a), (second, b) = _filled(one), _filled(other)
    text = form.format(one.name, other.name)
    return Term(text, (sql or form).format(first, second), lambda: join(a, b))


def _test(text: str, sql: str, holds: Callable[[], np.ndarray], is_plain: bool = False) -> Term:
    return Term(text, sql, holds, is_test=True, is_plain=is_plain)


def _gaps(feature: Feature) -> Callable[[], np.ndarray]:
    return lambda: np.isnan(feature.values)


def _above(one: Feature, other: Feature) -> Term:
    text, sql = f"{one.name} > {other.name}", f"{one.sql} > {other.sql}"
    return _test(text, sql, lambda: one.values > other.values)


def _steps(feature: Feature) -> Iterator[Term]:
    known = feature.values[~np.isnan(feature.values)]
    if len(np.unique(known)) < 3:
        return
    edges = np.quantile(known, np.linspace(0.02, 0.98, 17)).tolist()
    for cut in dict.fromkeys(map(roundest, edges[1::2], edges[::2], edges[2::2])):
        text, sql = (f"{name} > {literal(cut)}" for name in (feature.name, feature.sql))
        yield _test(text, sql, _over(feature, cut))


def _over(feature: Feature, cut: float) -> Callable[[], np.ndarray]:
    return lambda: feature.values > cut


def _words(feature: Feature, is_chosen: np.ndarray) -> Iterator[Term]:
    """Each of them. Of many, such as ids, the favourites: alone, and in ever larger sets."""
    count = len(feature.words or ())
    offered, won = (np.bincount(feature.codes, w, count)[:count] for w in (None, is_chosen))
    best = np.argsort(-won / (offered + 1), kind="stable").tolist()
    sets = [[code] for code in best[:12]] + [best[:n] for n in (2, 4, 8, 16) if 2 * n < count]
    return (_among(feature, sorted(codes)) for codes in sets)


def _among(feature: Feature, codes: list[int]) -> Term:
    words = [(feature.words or ())[code] for code in codes]
    listed = ", ".join(map(literal, words))
    sql = f"{feature.sql} IN ({listed})" if codes[1:] else f"{feature.sql} = {listed}"
    text = f"{feature.name} is {' or '.join(map(spoken, words))}"
    return _test(text, sql, lambda: np.isin(feature.values, codes), is_plain=True)


def _same_word(one: Feature, other: Feature) -> Iterator[Term]:
    mine, theirs = one.words or (), other.words or ()
    if set(mine) & set(theirs):
        codes = np.array([theirs.index(word) if word in theirs else -1 for word in mine] + [-1, -1])
        text, sql = f"{one.name} is the row's {other.name}", f"{one.sql} = {other.sql}"
        yield _test(text, sql, lambda: codes[one.codes] == other.codes)
