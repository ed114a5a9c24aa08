"""Whether a policy beats the logged one, in plain words."""

from typing import Literal

from offbeat.evaluation.estimates import MOST_UNSUPPORTED, Estimates

Verdict = Literal["better", "worse", "cannot_tell"]

_FEWEST_EPISODES = 10
_NAMES = {"fqe": "Fitted Q evaluation", "wdr": "The weighted doubly robust estimator"}


def judge(found: Estimates) -> tuple[Verdict, list[str]]:
    """One estimator decides, chosen without a look at which way it points. Others can only veto."""
    unsupported = found.diagnostics["unsupported_share"]
    if unsupported > MOST_UNSUPPORTED:
        return "cannot_tell", [
            f"{unsupported:.0%} of the policy's actions are ones that the log hardly ever takes in "
            "such a state, so the log cannot show what they lead to."
        ]
    if found.episodes < _FEWEST_EPISODES:
        return "cannot_tell", [f"There are only {found.episodes} episodes to judge by."]
    if not (name := _decider(found)):
        withheld = [f"{_NAMES[name]} is withheld: {found.withheld[name]}" for name in _NAMES]
        return "cannot_tell", withheld
    value, gain = found.values[name].value, found.gains[name]
    reasons = [
        f"{_NAMES[name]} puts the policy's {found.yardstick} at {value:.4g}, against "
        f"{found.logged.value:.4g} in the {found.episodes:,} logged episodes.",
        f"With 95% confidence the gain is from {gain.low:.3g} to {gain.high:.3g}.",
    ]
    rounding = 1e-6 * max(abs(value), abs(found.logged.value))
    sign = (gain.low > rounding) - (gain.high < -rounding)
    if not sign:
        return "cannot_tell", [*reasons, "That includes 0. More logged episodes would narrow it."]
    for other, own in found.gains.items():
        # Plain importance sampling also moves with the chance error in its weights' sum.
        if other.startswith(("w", "fqe")) and max(sign * own.low, sign * own.high) < 0:
            return "cannot_tell", [*reasons, f"But the estimator {other} finds the opposite."]
    return "better" if sign > 0 else "worse", reasons


def _decider(found: Estimates) -> str | None:
    """Logged propensities need no model to be right, and so count unless they are far noisier."""
    widths = {name: found.gains[name].half_width for name in _NAMES if name in found.gains}
    if "wdr" in widths and found.diagnostics["propensities"] == "logged":
        widths["wdr"] /= 2
    return min(widths, key=widths.__getitem__, default=None)
