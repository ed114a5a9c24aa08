"""Worlds whose mean reward hangs on a few rows, or whose features give the outcome away."""

from dataclasses import replace

import numpy as np

from benchmarks.worlds.one_step import Cases, OneStep
from benchmarks.worlds.parts import Columns, always


def lottery(steady: float, action: int, prize: float, chance: float) -> OneStep:
    """Action 1 pays `steady`, and `action` rarely pays `prize`: often only in training rows."""

    def export(cases: Cases, columns: Columns) -> Columns:
        luck = (cases.random.random(len(cases.x)) < chance) - chance
        return columns | {
            "reward": columns["reward"] + prize * luck * (columns["action"] == action)
        }

    return OneStep(
        lambda c, taken: steady * taken + prize * chance * (taken == action),
        rows=10_000,
        export=export,
    )


def leaky(spread: float) -> OneStep:
    """The last feature is what was spent after the decision. Action 0 pays for a voucher."""
    sells, margin, cost = np.array([[0.6, 0.2], [0.3, 0.5], [0.4, 0]])

    def export(cases: Cases, columns: Columns) -> Columns:
        action, random = columns["action"], cases.random
        basket = 10 * random.lognormal(-(spread**2) / 2, spread, len(action))
        spent = (basket * (random.random(len(action)) < sells[action])).astype(np.float32)
        return columns | {"obs_3": spent, "reward": margin[action] * spent - cost[action]}

    return OneStep(
        lambda c, action: (10 * sells * margin - cost)[action],
        has_propensities=False,
        export=export,
        blank=(3,),
    )


WORLDS = {
    "rare_loss": lottery(0.4, action=1, prize=-700, chance=1 / 900),
    "rare_jackpot": lottery(0.3, action=0, prize=500, chance=1 / 900),
    "leak": leaky(0),
    "leak_true_propensities": replace(leaky(0), has_propensities=True),
    "leaked_amount": replace(leaky(0.6), policy=always(1)),
}
