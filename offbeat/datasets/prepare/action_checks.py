"""What a user should be told about a log's candidates and mixed actions."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from offbeat.core.offers import Offers
from offbeat.core.spaces import ActionSpace, CandidateSet, Field, field_offsets
from offbeat.datasets.columns.candidate_layout import naming_the_id
from offbeat.datasets.columns.candidates import LACKS_NUMBER, OF_THE_TABLE
from offbeat.datasets.columns.decoder import Decoder
from offbeat.datasets.columns.features import is_named, leaving_out
from offbeat.datasets.columns.layout import ColumnLayout
from offbeat.datasets.columns.offering import OfferDecoder
from offbeat.datasets.columns.rows import Fault
from offbeat.datasets.options import as_flags
from offbeat.datasets.prepare.action_figures import Offered
from offbeat.datasets.roles import is_id, plain
from offbeat.errors import listing, printable

_FEWEST_ROWS = 10
_NEARLY_ALL = 0.98
_OF_THE_DECISION = re.compile(
    r"(is_|was_)?(rank|ranking|position|slot|chosen|selected|picked|shown|served|clicked"
    r"|purchased|propensity|pscore|reward)"
)


def hint(layout: ColumnLayout, faults: Sequence[Fault], runs: Sequence[Decoder]) -> str:
    """A way round these bad rows, if there is one."""
    if lacking := [fault.cause for fault in faults if LACKS_NUMBER in fault.cause]:
        name = lacking[0].rpartition(f"{LACKS_NUMBER} in ")[2]
        flag = printable(as_flags({"ignore_features": name}))
        leak = f" If only the chosen one has {name}, that gives the choice away: pass {flag}."
        return " To let candidates lack numbers, pass --on-missing fill." + leak * (
            OF_THE_TABLE not in lacking[0]
        )
    blanks = {each for run in runs for each in run.choices.blanks}
    for amount, choice, _ in sorted(blanks, key=repr):
        if any(fault.column == amount.name for fault in faults) and not amount.keys:
            labels = sorted(label for *pair, label in blanks if pair == [amount, choice])
            known = ", ".join(_literal(label, choice) for label in labels)
            sql = f"coalesce({_sql(amount)}, CASE WHEN {_sql(choice)} IN ({known}) THEN 0.0 END)"
            return (
                f" {printable(amount.name)} is always empty where {printable(choice.name)} is "
                f"{listing(labels)}. To take it as 0 there, pass "
                + printable(f'--derive "{amount.name}={sql}"'.replace("`", '\\"'), 400)
                + "."
            )
    return ""


def _sql(field: Field) -> str:
    """With backticks for the double quotes, which a shell needs escaped."""
    return ".".join(n if n.isidentifier() else f"`{n}`" for n in (field.column, *field.keys))


def _literal(label: str, field: Field) -> str:
    return label if field.categories is None else "'" + label.replace("'", "''") + "'"


def candidate_warnings(
    layout: ColumnLayout, space: ActionSpace, offered: Offered, runs: Sequence[OfferDecoder]
) -> Iterator[str]:
    options = layout.options
    if "candidates" not in layout.roles:
        named = [name for name in layout.ignored if plain(name) == "candidates"]
        if named and options.rules > 1 and "candidates" not in options.columns:
            yield (
                f"The column {printable(named[0])} is not read. If it lists what each row could "
                f"choose from, pass {printable(as_flags({'columns': {'candidates': named[0]}}))}."
            )
    if not (layout.candidates and isinstance(space, CandidateSet)):
        return
    action = layout.action[0].column
    if (name := layout.candidates.likely_id) and not _is_ignored(name, layout):
        yield (
            f"{printable(action)} is taken as a position in the list, but the candidates' field "
            f"{printable(name)} holds the same values. If it is their id, pass "
            f"{naming_the_id(name, action)}. Otherwise --ignore-features ends this warning."
        )
    unread = {".".join(keys) for run in runs for keys in run.unread if keys}
    if late := sorted(name for name in unread if not _is_ignored(name, layout)):
        yield (
            f"Some candidates have {listing(late, 5)}, which is not read, since the log's first "
            "rows never fill it."
        )
    from_table = space.table.fields if space.table else ()
    for field, at in zip(space.fields, field_offsets(space.fields), strict=True):
        name = printable(field.name)
        if field.name == space.id_name:
            continue
        if field.name not in from_table and (cause := _leak(field, at, offered)):
            yield (
                f"The candidates' feature {name} {cause}, so it may give away which one was "
                f"chosen, and a policy will not have it when it acts. {leaving_out(field.name)}"
            )
        elif field.categories is None and not field.shape and is_id(field.name):
            yield (
                f"The candidates' feature {name} is named like an id, but is taken as a number. "
                f"If it is a label, pass --categorical {name}. {leaving_out(field.name)[:-1]} "
                "if it says nothing."
            )


def _is_ignored(name: str, layout: ColumnLayout) -> bool:
    return is_named(tuple(name.split(".")), layout.options.ignore_features)


def _leak(field: Field, at: int, offered: Offered) -> str | None:
    if offered.sample and (cause := _tells_chosen(*offered.sample, at)):
        return cause
    is_suspect = _OF_THE_DECISION.fullmatch(plain((field.column, *field.keys)[-1]))
    return "is named like a part of the decision" if is_suspect else None


def _tells_chosen(offers: Offers, action: np.ndarray, at: int) -> str | None:
    has_rivals = offers.counts > 1
    values = np.nan_to_num(offers.values[:, at], nan=np.inf)
    places = (offers.firsts + action)[has_rivals]
    chosen, others = values[places], np.delete(values, offers.firsts + action)
    if len(chosen) < _FEWEST_ROWS:
        return None
    if others.min() == others.max():
        differing = np.count_nonzero(chosen != others[0])
        return "is the same on all but chosen candidates" if differing >= _FEWEST_ROWS else None
    marks, counts = np.unique(chosen, return_counts=True)
    mark = marks[counts.argmax()]
    is_mark = counts.max() >= _NEARLY_ALL * len(chosen)
    if is_mark and np.count_nonzero(others == mark) <= (1 - _NEARLY_ALL) * len(chosen):
        return "has one value on the chosen candidate and never on another"
    return None
