"""New data in the spaces of the run that a job starts from. Their vocabularies grow to hold it."""

import logging
from dataclasses import replace

import numpy as np

from offbeat.core.spaces import (
    ActionSpace,
    CandidateSet,
    Continuous,
    Discrete,
    Field,
    Mixed,
    ObservationSpace,
    choices_of,
    labelled_choices,
    space_of_choices,
)
from offbeat.core.spec import DataSpec, floats
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.prepare.checks import bounds_warnings
from offbeat.datasets.streaming.joining import joined_choice, joined_mixed
from offbeat.errors import InputError, listing
from offbeat.policy.observations import positions

logger = logging.getLogger(__name__)


def adopt_spaces(data: OfflineData, earlier: DataSpec) -> None:
    def refuse(what: str, was: object, now: object) -> InputError:
        return InputError(f"--init-from: that run has {what} {was}, but this data has {now}.")

    observations, actions = data.spec.observations, data.spec.actions
    names = [field.name for field in observations.fields]
    if not observations.is_laid_out_like(earlier.observations):
        raise refuse("observations of", earlier.observations, observations)
    earlier_names = [field.name for field in earlier.observations.fields]
    if names != earlier_names and sorted(names) == sorted(earlier_names):
        raise refuse("the columns in the order", listing(earlier_names), listing(names))
    adopted = earlier.actions
    if "candidates" in (actions.kind, adopted.kind):
        adopted = _adopted_candidates(actions, adopted)
    elif _form(actions) != _form(adopted):
        raise refuse("actions that are", _shown(adopted), _shown(actions))
    elif isinstance(actions, Continuous) and isinstance(adopted, Continuous):
        if isinstance(actions, Mixed) and isinstance(adopted, Mixed):
            adopted = _adopted_mixed(actions, adopted)
        adopted = replace(adopted, logged_normalized=actions.logged_normalized)
        data.warnings += bounds_warnings(data.spec.statistics.action, adopted, "the earlier run")
    elif not data.spec.has_masks:
        adopted = space_of_choices([*map(_joined, choices_of(adopted), choices_of(actions))])
    elif {*choices_of(adopted)[0].labels} < {*choices_of(actions)[0].labels} or adopted == actions:
        adopted = actions  # its masks have a place for each of its own
    else:
        raise refuse("masks for the actions", _shown(adopted), _shown(actions))
    logged, statistics = _adopted(observations, earlier.observations), data.spec.statistics
    if logged.filling != observations.filling and earlier.statistics.obs.count:
        # Those of the data's own rows are of other fillings, and perhaps of other marks.
        moments = replace(earlier.statistics.obs, count=statistics.transitions)
        statistics = replace(statistics, obs=moments, fences=earlier.statistics.fences)
    data.spec = replace(data.spec, observations=logged, actions=adopted, statistics=statistics)


def _form(space: ActionSpace) -> object:
    """All but the labels."""
    kinds = [
        (getattr(each, "entry", 0), isinstance(each.labels[0], str))
        for each in labelled_choices(space)
    ]
    return kinds, isinstance(space, Continuous) and space.size


def _shown(space: ActionSpace) -> str:
    labels = "; ".join(listing(each.labels) for each in labelled_choices(space))
    return f"{space} ({labels})" if labels else str(space)


def _joined(earlier: Discrete, own: Discrete) -> Discrete:
    return earlier if {*own.labels} <= {*earlier.labels} else joined_choice(earlier, own)


def _adopted_mixed(own: Mixed, earlier: Mixed) -> Mixed:
    """An old label keeps the ranges of its amounts, in whose units the networks give them."""
    if [each.labels for each in own.choices] == [each.labels for each in earlier.choices]:
        return earlier
    joined = joined_mixed(earlier, own)
    choices = []
    for was, now in zip(earlier.choices, joined.choices, strict=True):
        ends = np.array([now.low, now.high])
        places = np.ix_(np.arange(2), positions(was.labels, now.labels), np.array(earlier.amounts))
        ends[places] = np.array([was.low, was.high])[..., earlier.amounts]
        choices.append(replace(now, low=(*map(floats, ends[0]),), high=(*map(floats, ends[1]),)))
    return replace(joined, choices=tuple(choices))


def _with_new_words(earlier: tuple[Field, ...], own: tuple[Field, ...]) -> tuple[Field, ...]:
    """At the end of each vocabulary, so that the old ones keep their codes."""
    words = iter(ObservationSpace(own).vocabularies.values())
    return tuple(
        field
        if field.categories is None
        else replace(field, categories=tuple(dict.fromkeys((*field.categories, *next(words)))))
        for field in earlier
    )


def _adopted_candidates(own: ActionSpace, earlier: ActionSpace) -> CandidateSet:
    """The earlier networks fix the features. The lists and the items are the new data's."""
    now, was = (
        [(f.name, f.shape, f.categories is None) for f in getattr(space, "fields", ())]
        for space in (own, earlier)
    )
    if not (isinstance(own, CandidateSet) and isinstance(earlier, CandidateSet) and now == was):
        names = [listing(each[0] for each in form) or "none" for form in (was, now)]
        raise InputError(
            f"--init-from: that run's candidates have the features {names[0]}, "
            f"but this data's have {names[1]}."
        )
    earlier, table = replace(earlier, fields=_with_new_words(earlier.fields, own.fields)), own.table
    if table:
        values = np.array(table.values, float).reshape(len(table.ids), -1)
        for at, words in own.features.vocabularies.items():
            codes = np.append(positions(words, earlier.features.vocabularies[at]), -1)
            values[:, at] = codes[np.nan_to_num(values[:, at], nan=-1).astype(int)]
        table = replace(table, values=tuple(v if v == v else None for v in values.ravel().tolist()))
    learned = {name: getattr(earlier, name) for name in ("fields", "shift", "scale", "gaps")}
    return replace(own, **learned, table=table)


def _adopted(own: ObservationSpace, earlier: ObservationSpace) -> ObservationSpace:
    """The earlier networks fix the marks. What the numbers are made from is the new data's."""
    earlier = replace(earlier, fields=_with_new_words(earlier.fields, own.fields))
    filling = earlier.filling or (own.filling and replace(own.filling, marked=()))
    adopted = replace(earlier, history=1, embedding=None, filling=filling)
    signs = [[field.column[:1] == "-" for field in each.fields] for each in (own, earlier)]
    sql = [each.derivation.columns if each.derivation else () for each in (own, earlier)]
    if sql[0] == sql[1] and signs[0] == signs[1]:
        return replace(adopted, derivation=own.derivation)
    logger.warning(
        "--init-from: that run derives or negates its observations otherwise. "
        "The new policy takes them as this data has them."
    )
    words = iter(earlier.vocabularies.values())
    fields = [f if f.categories is None else replace(f, categories=next(words)) for f in own.fields]
    return replace(adopted, fields=tuple(fields), images=own.images, derivation=own.derivation)
