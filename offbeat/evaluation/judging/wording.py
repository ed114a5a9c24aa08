"""A result in plain words: its reasons, its assumptions, and what would settle it."""

from collections.abc import Iterator
from math import ceil, floor, log10

from offbeat.errors import listing, printable
from offbeat.evaluation.arms import FEWEST_TRIES
from offbeat.evaluation.judging.hidden_odds import STRONGEST
from offbeat.evaluation.judging.results import DIRECTIONS, Estimates, sign_of

_NAMES = {"fqe": "Fitted Q evaluation", "wdr": "The weighted doubly robust estimator"}
_FOR_POWER = (1.96 + 0.84) / 1.96  # four times in five, the interval then leaves out 0
_NOTABLE_ODDS = 1.2
_HOPELESS = 100  # times as many episodes


def reasons(found: Estimates) -> list[str]:
    return [*(() if found.failed else _figures(found)), *notes(found)]


def _figures(found: Estimates) -> Iterator[str]:
    if not (found.gain and found.value and found.baseline):
        return
    other = "the policy that it is compared with" if found.has_rival else "the logged policy"
    yield (
        f"The policy's mean {found.yardstick} is estimated at {found.value.value:.4g}, against "
        f"{found.baseline.value:.4g} for {other}, from {found.episodes:,} {_unit(found)}s."
    )
    span = f"from {found.gain.low:.3g} to {found.gain.high:.3g}"
    yield f"With {100 * found.level:.6g}% confidence the gain is {span}."


def notes(found: Estimates) -> Iterator[str]:
    """The reasons that the figures do not give."""
    yield from (check.message for check in found.failed)
    if found.failed and found.direction and (gain := found.gain):
        change = f"{gain.value:+.3g} (from {gain.low:+.3g} to {gain.high:+.3g})"
        yield f"Under the policy it is {DIRECTIONS[found.direction]}: it changes by {change}."
    if found.failed:
        return
    if not found.decided_by:
        by_cause = {found.withheld[name]: _NAMES[name] for name in _NAMES if name in found.withheld}
        yield from (f"{name} is withheld: {cause}" for cause, name in by_cause.items())
        return
    if (odds := found.hidden_odds["assumed"]) != 1:
        yield f"The interval allows for a hidden cause that changes the odds {odds:g}-fold."
    if not found.sign:
        yield "The interval of the gain includes 0."
    yield from (check.message for check in found.checks if _is_caveat(check.name, check.status))
    opposite = {1: "worse", -1: "better"}.get(found.sign)
    if odd := [f"{g['column']} {g['label']}" for g in found.subgroups if g["verdict"] == opposite]:
        yield f"But it is {opposite} for {listing(odd)}."


def episodes_needed(found: Estimates) -> int | None:
    """How many more would probably settle it, if the gain is as estimated."""
    if found.sign or found.failed or not (gain := found.gain) or not (plain := found.plain_gain):
        return None
    bounded = plain.low - gain.low if gain.value > 0 else gain.high - plain.high
    if (room := abs(gain.value) - bounded) * _HOPELESS**0.5 <= _FOR_POWER * plain.half_width:
        return None
    return _rounded_up(max(found.episodes * ((_FOR_POWER * plain.half_width / room) ** 2 - 1), 1))


def _rounded_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(floor(log10(count)) - 1, 0)
    return int(ceil(count / unit) * unit)


def would_settle(found: Estimates) -> Iterator[str]:
    gain, plain = found.gain, found.plain_gain
    if found.sign:
        return
    if found.failed:
        yield from filter(None, (check.advice for check in found.failed))
    elif not (gain and plain):
        yield _for_weights(found)
    elif more := episodes_needed(found):
        new = f", of new values of {printable(found.groups['column'])}," if found.groups else ""
        needed = f"About {more:,} more judged {_unit(found)}s{new}"
        yield f"{needed} would settle it, if the gain is as estimated."
    elif found.hidden_odds["assumed"] != 1 and sign_of(plain, found.logged.value):
        yield "Only random actions that nobody overrides can rule out a hidden cause."
    elif found.baseline and found.baseline.low > 0 and found.baseline.value < gain.half_width:
        level, reach = found.baseline.value, max(-gain.low, gain.high)
        more = _rounded_up(found.episodes * ((2 * gain.half_width / level) ** 2 - 1))
        yield (
            f"The log is too small: it leaves room for a change of {reach:.2g}, where the baseline "
            f"is {level:.2g}. Up to {more:,} more judged {_unit(found)}s would narrow that to half "
            "of the baseline. Fewer will do if they try the policy's actions more often."
        )
    elif gain.half_width > 1e-9 * (1 + abs(found.logged.value)):
        yield (
            f"The two may well be equal, and differ by {max(-gain.low, gain.high):.2g} at most. "
            f"Four times as many {_unit(found)}s would about halve that."
        )
    else:
        yield "The log shows no difference at all between the two."


def assumptions(found: Estimates) -> Iterator[str]:
    """Those that no log can test, and those that this one could not."""
    yield " ".join(_no_hidden_cause(found))
    yield "The world stays as it was when the log was made, and the policy meets similar cases."
    units = f"{_unit(found).capitalize()}s"
    if found.groups:
        units = f"Different values of {printable(found.groups['column'])}"
    yield f"{units} do not affect one another, as they would by sharing a stock or a budget."
    if found.yardstick.horizon == 1:
        yield "A decision has no effect on later rewards, or such effects are not meant to count."
    elif found.decided_by == "fqe":
        yield (
            "The policy does not, step by step, drift into situations beyond any in the log, of "
            "which the fitted model can only guess."
        )
    for check in found.checks:
        if check.name == "support" and (check.below or check.above):
            yield "An action that the log never tried does no worse or better than any that it did."
        elif check.name == "cut_offs" and check.status == "passed":
            yield "The episodes that were cut off would have gone on as the others did."
        elif check.status in ("assumed", "not_tested"):
            yield check.message


def _no_hidden_cause(found: Estimates) -> Iterator[str]:
    odds = found.hidden_odds
    assumed, tipping, observed = odds["assumed"], odds["tipping_point"], odds["observed"]
    if assumed != 1:
        yield f"No hidden cause changes an action's odds more than {assumed:g}-fold."
    elif found.diagnostics.get("propensities") == "logged":
        yield "The actions were drawn with the logged propensities, and nobody overrode them."
    else:
        yield "Nothing that the log leaves out influenced both the actions and their results."
    if not found.sign:
        return
    if not tipping:
        yield f"The verdict would survive a hidden cause that changed the odds {STRONGEST:g}-fold."
        return
    yield f"A hidden cause that changed an action's odds {tipping:.2f}-fold could undo the verdict."
    if observed and observed > _NOTABLE_ODDS:
        yield f"For comparison, the observations change them up to about {observed:,.1f}-fold."


def _for_weights(found: Estimates) -> str:
    size = found.diagnostics.get("effective_sample_size")
    if size and found.yardstick.horizon == 1 and size < FEWEST_TRIES:
        return (
            "The log takes the policy's actions too seldom. It needs at least "
            f"{ceil(FEWEST_TRIES / size)} times as many decisions, or to try them more often."
        )
    return "Log more episodes in which the policy's actions are tried, or shorten the --horizon."


def _unit(found: Estimates) -> str:
    return "decision" if found.yardstick.horizon == 1 else "episode"


def _is_caveat(name: str, status: str) -> bool:
    return status == "warning" and name in ("horizon", "drift", "left_out", "history", "weights")
