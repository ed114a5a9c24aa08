"""Worlds with far fewer independent units than rows, and no gain to be had.

Even an honest 95% interval errs in some of these: in 5% where the gain is exactly 0.
"""

from benchmarks.worlds.one_step import Clustered
from benchmarks.worlds.parts import always

WORLDS = {
    # The coin is thrown once for each user, and a learner can tell users apart.
    "users_sticky": Clustered(lambda c, action: 1.2 * c.hidden, shared=("x", "hidden", "draw")),
    # Only the id shows that rows belong together.
    "users_sticky_new_features": Clustered(
        lambda c, action: 1.2 * c.hidden - 0.04 * action,
        policy=always(1),
        shared=("hidden", "draw"),
    ),
    # A learner finds who likes action 1, which is of no use with new users.
    "users_personal_effects": Clustered(lambda c, action: (c.hidden - 0.04) * action, units=80),
    # The coin is thrown once a day, and each day has its own weather. Only times show the days.
    "switchback": Clustered(
        lambda c, action: 0.7 * c.hidden - 0.04 * action,
        policy=always(1),
        units=28,
        shared=("hidden", "draw"),
        id_column=None,
    ),
}
